"""Every way into libcuda wakes a frozen process. Ungated, most of these calls would segfault."""

import ctypes
import platform
import struct
import subprocess

import pytest
from support.compiler import LIBCUDA, PROGRAMS, build, build_library
from support.kernels import Lab
from support.target import wait_until

from ipy_ckpt import control, procfs, shim
from ipy_ckpt.control import ControlPage
from ipy_ckpt.helper.client import HelperClient

SETUP = """
Call = ctypes.CFUNCTYPE(ctypes.c_int)
out = lambda: ctypes.create_string_buffer(256)

def look_up(name, getter=gpu.lib.cuGetProcAddress_v2):
    address = ctypes.c_void_p()
    assert getter(name, ctypes.byref(address), 12000, ctypes.c_uint64(0), None) == 0
    return address.value

def in_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(lambda: gpu.make_current() or function()).result()

def from_table():
    table = ctypes.POINTER(ctypes.c_void_p)()
    gpu.call("cuGetExportTable", ctypes.byref(table), b"0123456789abcdef")
    return table[1]
"""
WAYS_IN = {
    "dlsym": "ctypes.CDLL('libcuda.so.1').cuCtxSynchronize",
    "with the GIL": "ctypes.PyDLL('libcuda.so.1').cuCtxSynchronize",
    "by path": f"ctypes.CDLL({str(LIBCUDA)!r}).cuCtxSynchronize",
    "by another name": "ctypes.CDLL(f'{home}/libcuda.so').cuCtxSynchronize",
    "cuGetProcAddress": "Call(look_up(b'cuCtxSynchronize', gpu.lib.cuGetProcAddress))",
    "cuGetProcAddress_v2": "Call(look_up(b'cuCtxSynchronize'))",
    "cuGetProcAddress of itself": (
        "Call(look_up(b'cuCtxSynchronize', type(gpu.lib.cuInit)(look_up(b'cuGetProcAddress'))))"
    ),
    "linked": "ctypes.CDLL(f'{home}/linked.so').synchronize",
    "deep binding": "ctypes.CDLL(f'{home}/deep.so', os.RTLD_DEEPBIND).synchronize",
    "export table": "Call(from_table())",
}


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("gate")) as lab:
        for name in "linked.so", "deep.so":
            build_library(lab.home / name, PROGRAMS / "linked.c", LIBCUDA)
        (lab.home / "libcuda.so").symlink_to(LIBCUDA)
        script = lab.script().load()
        script(f"home = {str(lab.home)!r}\n{SETUP}")
        yield script


@pytest.fixture
def frozen(shared):
    shared("_ = ipy_ckpt.freeze()")
    yield shared
    assert shared.whole()


def woken_by(script):
    assert script.state == "running"
    return script("ipy_ckpt.status().woken_by")


@pytest.mark.parametrize("way", WAYS_IN)
def test_every_way_in_wakes_it_from_any_thread(frozen, way):
    name = "a CUDA library call" if way == "export table" else "cuCtxSynchronize"
    frozen(f"call = {WAYS_IN[way]}")
    assert frozen.state == "frozen"
    assert frozen("call()") == 0
    assert woken_by(frozen) == f"{name} in the main thread"
    assert frozen("ipy_ckpt.freeze(); in_thread(call)") == 0
    assert woken_by(frozen).startswith(f"{name} in thread ")


def test_a_held_call_keeps_its_arguments_on_the_stack(frozen):
    frozen("word = gpu.alloc(4); gpu.memset32(word, 40, 1); _ = ipy_ckpt.freeze()")
    frozen("gpu.add(word, 1, 2)")
    assert woken_by(frozen) == "cuLaunchKernel in the main thread"
    assert frozen("gpu.read(word, 4)") == struct.pack("<I", 42)


def test_harmless_queries_leave_it_frozen(frozen):
    frozen("""
gpu.make_current()
for query in "cuCtxGetCurrent", "cuCtxGetDevice", "cuDeviceGetCount", "cuDriverGetVersion":
    gpu.call(query, out())
for query in "cuDeviceGet", "cuDeviceGetUuid", "cuDeviceTotalMem_v2":
    gpu.call(query, out(), 0)
gpu.call("cuDeviceGetAttribute", out(), 75, 0)
gpu.call("cuDevicePrimaryCtxGetState", 0, out(), out())
gpu.call("cuGetErrorString", 2, out())
gpu.call("cuStreamIsCapturing", 0, out())
_ = ipy_ckpt.status()
""")
    assert frozen.state == "frozen"


@pytest.mark.parametrize(
    "call",
    [
        "'cuDeviceGetName', out(), 256, 0",
        "'cuDeviceGetAttribute', out(), 13, 0",
        "'cuMemGetInfo_v2', out(), out()",
        "'cuInit', 0",
    ],
)
def test_queries_that_need_the_device_wake_it(frozen, call):
    frozen(f"gpu.call({call})")
    assert woken_by(frozen).startswith(call.split("'")[1])


def test_nvml_wakes_it_unless_a_background_monitor_asks(frozen):
    frozen("used(); ipy_ckpt.freeze(); monitor = ThreadPoolExecutor(1).submit(used)")
    wait_until(lambda: frozen.page.shim.held_quietly)
    assert "NVML query is waiting" in frozen("str(ipy_ckpt.status())")
    assert frozen.state == "frozen"
    assert frozen("used()") == frozen("monitor.result()")
    assert woken_by(frozen).startswith("nvml")


def test_a_monitor_that_holds_the_gil_wakes_it(frozen):
    frozen("in_thread(ctypes.PyDLL('libnvidia-ml.so.1').nvmlInit_v2)")
    assert woken_by(frozen).startswith("nvmlInit_v2 in thread")


def test_a_drain_that_deadlocks_on_the_gil_is_refused(lab):
    script = lab.script().load()
    script("""
from ipy_ckpt.process import this_process
fields = this_process().page.shim
go = threading.Event()
callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: go.wait())
gpu.call("cuLaunchHostFunc", 0, callback, 0)
pool = ThreadPoolExecutor(2, initializer=gpu.make_current)
waiting = pool.submit(gpu.synchronize)

def take_the_gil_to_the_gate():
    wait_until(lambda: fields.gate)
    sys.setswitchinterval(1000)
    go.set()
    return ctypes.PyDLL("libcuda.so.1").cuStreamQuery(None)

held = pool.submit(take_the_gil_to_the_gate)
wait_until(lambda: fields.calls_in_flight)
try:
    ipy_ckpt.freeze(timeout=1)
except ipy_ckpt.FreezeRefused as error:
    refusal = str(error)
""")
    assert "GPU work was still running" in script("refusal")
    assert script("waiting.result(), held.result() in (0, 600)") == (None, True)
    assert script.whole()


def test_many_cycles_under_busy_threads_lose_and_leak_nothing(kernel):
    kernel.run("""
stop, words = threading.Event(), [gpu.alloc(4) for _ in range(3)]

def count(word):
    gpu.make_current()
    gpu.memset32(word, 0, 1)
    added = 0
    while not stop.wait(0.001):
        gpu.add(word, 1, 1)
        gpu.synchronize()
        added += 1
    return added - int.from_bytes(gpu.read(word, 4), "little")

def cycle(times):
    for _ in range(times):
        ipy_ckpt.freeze()
        ipy_ckpt.thaw()

from concurrent.futures import ThreadPoolExecutor
losses = ThreadPoolExecutor(3).map(count, words)
cycle(2)
""")

    def holdings():
        return [
            len(held(pid))
            for pid in (kernel.pid, helper)
            for held in (procfs.descriptors, procfs.thread_names)
        ]

    helper = kernel.helper_pid
    before = holdings()
    kernel.run("cycle(100)")
    assert kernel.helper_pid == helper
    wait_until(lambda: all(now <= then for now, then in zip(holdings(), before, strict=True)))
    assert kernel.value("stop.set() or list(losses)") == [0, 0, 0]
    assert kernel.whole()


def test_python_mirrors_the_control_page_as_the_compiler_lays_it_out(tmp_path):
    facts = {
        "CONTROL_LAYOUT": control.LAYOUT,
        "HAZARD_COUNT": len(control.Hazard),
        "sizeof(struct control)": ctypes.sizeof(control.ShimFields),
        f"CONTROL_SIZE >= 4096 + {ctypes.sizeof(control.PythonFields)}": 1,
        "sizeof(struct control) <= 4096": 1,
    }
    for name, _ in control.ShimFields._fields_:
        field = getattr(control.ShimFields, name)
        facts[f"offsetof(struct control, {name})"] = field.offset
        facts[f"sizeof(((struct control *)0)->{name})"] = field.size
    for member in *control.Gate, *control.Phase, *control.Hazard:
        facts[f"{type(member).__name__.upper()}_{member.name}"] = member.value
    prints = "".join(f'printf("%d\\n", (int)({fact}));\n' for fact in facts)
    source = tmp_path / "layout.c"
    headers = '#include <stddef.h>\n#include <stdio.h>\n#include "control.h"\n'
    source.write_text(f"{headers}int main(void) {{\n{prints}}}\n")
    printed = subprocess.check_output([build(tmp_path / "layout", source)]).split()
    assert dict(zip(facts, map(int, printed), strict=True)) == facts


def test_a_program_bound_to_libcuda_at_its_start_is_gated_too(lab):
    program = build(lab.home / "early", PROGRAMS / "bound_early.c", LIBCUDA, "-Wl,-z,now")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([program], env=shim.preloading(lab.environ), **pipes) as early:
        assert early.stdout.readline() == b"ready\n"
        assert HelperClient(early.pid, ControlPage.of_process(early.pid)).change("freeze").changed
        early.stdin.close()
        assert early.wait() == 0


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the program is in x86-64 assembly")
def test_a_forwarder_never_writes_to_its_callers_stack(lab):
    program = build(lab.home / "sealed", PROGRAMS / "sealed_stack.c", LIBCUDA, "-Wl,-z,now")
    subprocess.run([program], env=shim.preloading(lab.environ), check=True)
