"""Builds the shim and the simulator: plain shared libraries that use no Python ABI."""

import os
import sys
from glob import glob

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

# Extension name -> the file it is built as, and its sources.
LIBRARIES = {
    "ipy_ckpt._native.shim": ("libipy_ckpt_shim.so", ["shim/*.c"]),
    "ipy_ckpt._native.sim.cuda": ("libcuda.so.1", ["shim/sim/*.c", "shim/sim/cuda/*.c"]),
    "ipy_ckpt._native.sim.nvml": ("libnvidia-ml.so.1", ["shim/sim/*.c", "shim/sim/nvml/*.c"]),
}
FILE_NAMES = {name.rpartition(".")[2]: file for name, (file, _) in LIBRARIES.items()}
COMPILE = ["-std=gnu11", "-O2", "-D_GNU_SOURCE", "-fvisibility=hidden", "-Wall", "-Wextra"]
SHIM_ONLY = ["-fno-plt"]  # the stand-ins call through jump slots, as the real libcuda does


def extension(name: str, file: str, patterns: list[str]) -> Extension:
    return Extension(
        name,
        sources=sorted(source for pattern in patterns for source in glob(pattern)),
        depends=glob("shim/**/*.h", recursive=True),
        extra_compile_args=[*COMPILE, "-pthread", *(SHIM_ONLY if name.endswith(".shim") else [])],
        extra_link_args=["-pthread", f"-Wl,-soname,{file}", "-Wl,-Bsymbolic", "-Wl,-z,now"],
        libraries=["dl"],
    )


class BuildLibraries(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        *package, name = fullname.split(".")
        return os.path.join(*package, FILE_NAMES[name])

    def copy_extensions_to_source(self) -> None:
        os.makedirs("ipy_ckpt/_native/sim", exist_ok=True)
        super().copy_extensions_to_source()


class WheelForEveryPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    ext_modules=[extension(name, *library) for name, library in LIBRARIES.items()]
    if sys.platform == "linux"
    else [],
    cmdclass={"build_ext": BuildLibraries, "bdist_wheel": WheelForEveryPython},
)
