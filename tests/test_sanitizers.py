"""The C under the address, undefined-behaviour and thread sanitizers."""

import functools
import platform
import subprocess
from tempfile import TemporaryDirectory

import pytest
from support.compiler import PROGRAMS, SHIM, build, build_library
from support.target import PATIENCE_SECONDS, wait_until

from ipy_ckpt import shim
from ipy_ckpt.control import ControlPage, Phase
from ipy_ckpt.helper.client import HelperClient

CYCLES = 12
STAGING = (
    "chunks codec control copy disk faulting image movers pages route spare staging store stream "
    "system"
)


def flags_for(sanitizers):
    return [f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all"]


def unrandomized(program):
    """Older sanitizers cannot start under a newer Linux's address randomisation."""
    prefix = ["setarch", platform.machine(), "-R"]
    allowed = subprocess.run([*prefix, "true"], capture_output=True).returncode == 0
    return [*prefix, program] if allowed else [program]


@pytest.mark.parametrize("sanitizers", ["address,undefined", "thread"])
def test_cycles_under_threads_and_forks(lab, tmp_path, sanitizers):
    flags = flags_for(sanitizers)
    libraries = [
        build_library(tmp_path / name, *flags, "-fvisibility=hidden", "-Wl,-Bsymbolic", *c, "-ldl")
        for name, c in {
            "libshim.so": [*SHIM.glob("*.c")],
            "libcuda.so.1": [*SHIM.glob("sim/*.c"), *SHIM.glob("sim/cuda/*.c")],
        }.items()
    ]
    linking = [*libraries, f"-Wl,-rpath,{tmp_path}", "-Wl,-z,lazy"]
    program = build(tmp_path / "stress", *flags, PROGRAMS / "stress.c", *linking)
    environ = lab.environ | {
        shim.HELPER_VARIABLE: shim.helper_command(),
        "IPY_CKPT_COPY_THREADS": "3",
        "IPY_CKPT_FAULT_THREADS": "3",
        "IPY_CKPT_KEEP_BUFFER": "on",
        "TSAN_OPTIONS": "halt_on_error=1 atexit_sleep_ms=0",
    }
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    stress = lab.enter_context(subprocess.Popen(unrandomized(program), env=environ, **pipes))
    lab.callback(stress.kill)
    assert stress.stdout.readline() == b"ready\n"
    page = ControlPage.of_process(stress.pid)
    for cycle in range(2 * CYCLES):
        if cycle == CYCLES:
            lab.set_fault("staging-fixed")
        assert HelperClient(stress.pid, page).change("freeze").accelerated
        wait_until(lambda: page.phase is Phase.RUNNING)
        assert page.shim.copied_bytes
    # The program's threads thaw it at once, sometimes before any chunk has reached the disk.
    through_disk = []
    while sum(through_disk) < CYCLES and len(through_disk) < 10 * CYCLES:
        assert HelperClient(stress.pid, page).change("freeze", to="disk").accelerated
        wait_until(lambda: page.phase is Phase.RUNNING)
        through_disk.append(bool(page.shim.verified_bytes))
    assert sum(through_disk) == CYCLES
    wait_until(lambda: not page.shim.releasing_bytes)
    stress.stdin.close()
    assert stress.wait(PATIENCE_SECONDS) == 0


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    """Runs a scenario of images.c, which copies as the real driver does."""
    sources = [PROGRAMS / "images.c", *(SHIM / f"{name}.c" for name in STAGING.split())]
    wraps = "-Wl,--wrap=pwritev2,--wrap=disk_read,--wrap=start_thread,--wrap=dlopen"

    @functools.cache
    def program(sanitizers):
        flags = flags_for(sanitizers) if sanitizers else []
        return build(tmp_path_factory.mktemp("images") / "images", *flags, *sources, "-ldl", wraps)

    def run(scenario, seed=0, sanitizers=None):
        with TemporaryDirectory(dir="/var/tmp") as disk:  # not a tmpfs
            command = [*unrandomized(program(sanitizers)), disk, scenario, str(seed)]
            subprocess.run(command, check=True, timeout=4 * PATIENCE_SECONDS)

    return run


@pytest.mark.parametrize(
    ("seed", "sanitizers"),
    [*((seed, None) for seed in range(8)), (8, "address,undefined"), (9, "thread")],
)
def test_every_byte_survives_random_streaming_faults_and_pokes(images, seed, sanitizers):
    images("random", seed, sanitizers)


@pytest.mark.parametrize(
    "scenario",
    ["let-go", "gap", "no-threads", "failed-restore", "misread", "shrinking", "fallbacks"],
)
def test_the_staging_in_a_corner(images, scenario):
    images(scenario)


@pytest.mark.parametrize("sanitizers", ["address,undefined", "thread"])
def test_parallel_copies_by_both_routes_and_the_choice_between_them(tmp_path, sanitizers):
    sources = (SHIM / f"{name}.c" for name in ("copy", "route", "stream", "system"))
    arguments = *flags_for(sanitizers), PROGRAMS / "routes.c", *sources
    program = build(tmp_path / "routes", *arguments, "-Wl,--wrap=route_for_copy")
    subprocess.run(unrandomized(program), check=True)


@pytest.mark.parametrize("variant", [[], ["-DIPY_CKPT_PORTABLE"]], ids=["streaming", "portable"])
def test_stream_copy_on_odd_sizes_and_alignments(tmp_path, variant):
    sources = PROGRAMS / "stream.c", SHIM / "stream.c"
    program = build(tmp_path / "stream", *flags_for("address,undefined"), *variant, *sources)
    subprocess.run(unrandomized(program), check=True)
