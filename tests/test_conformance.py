"""What the simulator and the real driver must both do.

Nothing here may endanger a real GPU: managed memory, IPC and a restore with no room belong in
test_simulator.py.
"""

import os
import signal
import stat
import struct

import pytest
from support.target import MIB, Machine, RemoteClient, TargetError

from ipy_ckpt import procfs
from ipy_ckpt.driver import protocol
from ipy_ckpt.driver.pipe_client import find_service_pipes
from ipy_ckpt.driver.protocol import Action, DriverState

SIZE = 16 * MIB
SETUP = f"""
gpu = Gpu()
data = gpu.alloc({SIZE})
gpu.fill(data, {SIZE // 4}, 1)
stream, event = create(gpu, "cuStreamCreate", 0), create(gpu, "cuEventCreate", 0)
gpu.call("cuEventRecord", event, stream)
gpu.synchronize()
"""
DIGEST = f"digest(gpu, data, {SIZE})"

both_clients = pytest.mark.parametrize("kind", ["pipe", "api"])


@pytest.fixture(scope="module", params=["simulator", pytest.param("real", marks=pytest.mark.gpu)])
def machine(request, tmp_path_factory):
    with Machine(tmp_path_factory.mktemp("sim") if request.param == "simulator" else None) as it:
        yield it


@pytest.fixture(scope="module")
def observer(machine):
    observer = machine.start()
    if not observer("nvml('DeviceGetPersistenceMode', index=0)"):
        observer("native.load_libcuda().cuInit(0)")  # a restore is reported to need it then
    return observer


@pytest.fixture(scope="module")
def shared_target(machine):
    """One for most tests, as a real context is slow to make."""
    return machine.start(SETUP)


@pytest.fixture
def target(shared_target, observer):
    yield shared_target
    client = RemoteClient(observer, shared_target)
    if client.state() == DriverState.CHECKPOINTED:
        client.act(Action.RESTORE)
    if client.state() == DriverState.LOCKED:
        client.act(Action.UNLOCK)


@pytest.fixture
def own_target(machine):
    target = machine.start(SETUP)
    yield target
    target.kill()


@pytest.fixture
def kind():
    return "pipe"


@pytest.fixture
def client(observer, target, kind):
    return RemoteClient(observer, target, kind)


def channel_of(pid):
    service = find_service_pipes(pid)
    with (
        open(f"/proc/{pid}/fd/{service.command}", "wb", buffering=0) as command,
        open(f"/proc/{pid}/fd/{service.reply}", "rb", buffering=0) as reply,
    ):
        command.write(protocol.RENDEZVOUS)
        return protocol.decode_channel(reply.read(protocol.REPLY_SIZE))


def device_mappings(pid):
    return [path for path in procfs.mapped_files(pid) if "/dev/nvidia" in path]


def hashed(index, seed):
    value = (index + seed * 0x9E3779B97F4A7C15) % 2**64
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    value = (value ^ value >> 27) * 0x94D049BB133111EB % 2**64
    return (value ^ value >> 31) % 2**32


def test_the_service_thread_starts_at_cuinit_and_names_two_pipes(machine):
    target = machine.start("cuda = native.load_libcuda()")
    assert find_service_pipes(target.pid) is None
    assert target("cuda.cuInit(0)") == 0
    for number in find_service_pipes(target.pid):
        assert stat.S_ISFIFO(os.stat(f"/proc/{target.pid}/fd/{number}").st_mode)
    target.kill()


@both_clients
def test_the_states_follow_the_actions_and_wrong_actions_do_no_harm(target, client):
    before = target(DIGEST)
    walk = [
        (DriverState.RUNNING, Action.LOCK, [Action.CHECKPOINT, Action.RESTORE, Action.UNLOCK]),
        (DriverState.LOCKED, Action.CHECKPOINT, [Action.LOCK, Action.RESTORE]),
        (DriverState.CHECKPOINTED, Action.RESTORE, [Action.LOCK, Action.CHECKPOINT, Action.UNLOCK]),
        (DriverState.LOCKED, Action.UNLOCK, [Action.LOCK, Action.RESTORE]),
    ]
    for state, right, wrong in walk:
        answers = {action: client.act(action) for action in wrong}
        assert answers == dict.fromkeys(wrong, protocol.WRONG_STATE)
        assert client.state() == state
        assert client.act(right) == protocol.SUCCESS
    assert client.state() == DriverState.RUNNING
    assert target(DIGEST) == before


def test_a_lock_times_out_behind_a_running_kernel(observer, own_target):
    own_target("gpu.spin(20)")
    for kind in "pipe", "api":
        client = RemoteClient(observer, own_target, kind)
        assert client.act(Action.LOCK, timeout_ms=50) == protocol.LOCK_TIMED_OUT
        assert client.state() == DriverState.RUNNING
    assert own_target("error_of(gpu.call, 'cuStreamQuery', 0)") == 600


def test_a_freeze_waits_for_queued_work(target, client):
    target("ran = []; callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(ran.append)")
    target("gpu.spin(0.2); gpu.call('cuLaunchHostFunc', 0, callback, 7)")
    client.freeze()
    assert target("ran") == [7]


def test_the_channel_changes_with_a_checkpoint_and_a_restore(target, client):
    running = channel_of(target.pid)
    client.freeze()
    checkpointed = channel_of(target.pid)
    client.thaw()
    assert running != checkpointed != channel_of(target.pid)


def test_a_checkpointed_process_has_left_the_gpu(machine, observer, target, client):
    assert procfs.device_descriptors(target.pid)
    assert device_mappings(target.pid)
    if machine.directory:  # in a container the real NVML knows other pids
        assert observer("rows()")[target.pid] >= SIZE
    gpu_bytes, host_bytes = observer("used()"), procfs.status_bytes(target.pid, "RssAnon")
    client.freeze()
    assert procfs.device_descriptors(target.pid) == []
    assert device_mappings(target.pid) == []
    assert target.pid not in observer("rows()")
    assert observer("used()") <= gpu_bytes - SIZE
    assert procfs.status_bytes(target.pid, "RssAnon") >= host_bytes + SIZE
    client.thaw()
    assert procfs.device_descriptors(target.pid)
    assert device_mappings(target.pid)


def test_queries_that_need_the_device_fail_while_checkpointed(target, client):
    answers = """[
    error_of(gpu.memory),
    error_of(gpu.call, "cuDeviceGetName", ctypes.create_string_buffer(256), 256, 0),
    *(error_of(create, gpu, "cuDeviceGetAttribute", number, 0) for number in (13, 17, 36)),
]"""
    client.freeze()
    assert target(answers) == [304] * 5
    client.thaw()
    assert target(answers) == [0] * 5


def test_harmless_queries_answer_while_checkpointed(target, client):
    target("""
def out():
    return ctypes.create_string_buffer(256)
queries = {
    "cuCtxGetCurrent": (out(),),
    "cuCtxGetDevice": (out(),),
    "cuCtxSetCurrent": (create(gpu, "cuCtxGetCurrent"),),
    "cuStreamIsCapturing": (stream, out()),
    "cuDeviceGet": (out(), 0),
    "cuDeviceGetCount": (out(),),
    "cuDeviceGetUuid": (out(), 0),
    "cuDeviceGetAttribute": (out(), 75, 0),
    "cuDriverGetVersion": (out(),),
    "cuDevicePrimaryCtxGetState": (0, out(), out()),
    "cuGetErrorName": (2, out()),
    "cuGetErrorString": (2, out()),
    "cuGetProcAddress_v2": (b"cuMemAlloc", out(), 12000, 0, out()),
}
calls = Background(gpu, **{name: lambda n=name: gpu.call(n, *queries[n]) for name in queries})
""")
    client.freeze()
    assert target("calls.start(); sorted(calls.pending())") == []


def test_the_queries_that_the_gate_does_not_count_answer_all_through_a_cycle(observer, own_target):
    own_target("""
def ask(name, *args):
    answer = ctypes.c_uint64()
    return getattr(gpu.lib, name)(*args, ctypes.byref(answer)), answer.value
def answers_to(*query):
    answers = {ask(*query)}
    while going:
        answers.add(ask(*query))
    seen[query[0]] = answers
def watching(*query):
    expected[query[0]] = {ask(*query)}
    return lambda: answers_to(*query)
going, seen, expected = True, {}, {}
queries = [
    ("cuCtxGetCurrent",),
    ("cuCtxGetDevice",),
    ("cuDevicePrimaryCtxGetState", 0, ctypes.create_string_buffer(4)),
]
if hasattr(gpu.lib, "cuCtxGetDevice_v2"):
    gpu.lib.second_version = lambda device: gpu.lib.cuCtxGetDevice_v2(device, None)
    queries.append(("second_version",))
calls = Background(gpu, **{query[0]: watching(*query) for query in queries})
calls.start()
""")
    client = RemoteClient(observer, own_target)
    for _ in range(3):
        client.freeze()
        client.thaw()
    assert own_target("going = False; sorted(calls.pending())") == []
    assert own_target("seen") == own_target("expected")
    assert own_target("{result for answers in seen.values() for result, _ in answers}") == {0}


def test_work_blocks_until_the_process_is_unlocked(observer, own_target):
    own_target("""
spare = gpu.alloc(MIB)
gpu.memset32(data, 41, 1)
used()
calls = Background(
    gpu,
    launch=lambda: gpu.add(data, 1, 1),
    copy=lambda: gpu.read(data, 4),
    allocate=lambda: gpu.alloc(MIB),
    free=lambda: gpu.free(spare),
    destroy=lambda: gpu.call("cuEventDestroy_v2", event),
    init=lambda: gpu.call("cuInit", 0),
    nvml=used,
)
""")
    client = RemoteClient(observer, own_target)
    client.freeze()
    blocked = own_target("calls.start(); sorted(calls.pending(0.2))")
    assert blocked == ["allocate", "copy", "destroy", "free", "init", "launch", "nvml"]
    client.thaw()
    assert own_target("sorted(calls.pending())") == []
    assert own_target("gpu.read(data, 4)") == struct.pack("<I", 42)


@pytest.mark.parametrize(
    "call", ["'cuCtxSynchronize'", "'cuStreamQuery', stream", "'cuEventSynchronize', event"]
)
def test_waiting_for_work_segfaults_while_checkpointed(observer, own_target, call):
    own_target(f"gpu.call({call})")
    RemoteClient(observer, own_target).freeze()
    with pytest.raises(TargetError, match=f"status {-signal.SIGSEGV}"):
        own_target(f"gpu.call({call})")


@both_clients
def test_the_identity_device_map_restores(observer, target, client):
    if int(observer("nvml('SystemGetDriverVersion')").split(".")[0]) < 580:
        pytest.skip("device maps need driver 580")
    uuids = target("[uuid_of(gpu, n) for n in range(create(gpu, 'cuDeviceGetCount'))]")
    before = target(DIGEST)
    client.freeze()
    assert client.act(Action.RESTORE, device_map=[(uuid, uuid) for uuid in uuids]) == 0
    assert client.act(Action.UNLOCK) == 0
    assert target(DIGEST) == before


def test_the_kernels_compute_the_same_words(target):
    count, seed, untouched = 3 * MIB + 5, 0xFEDCBA98, 7  # more words than a launch has threads
    target(f"words = gpu.alloc({4 * count + 4}); gpu.memset32(words, {untouched}, {count + 1})")

    def words_at(index):
        return list(struct.unpack("<3I", target(f"gpu.read(words + {4 * index}, 12)")))

    for launch, added in (f"fill(words, {count}, {seed})", 0), (f"add(words, {count}, -2)", -2):
        target(f"gpu.{launch}")
        for start in 0, 255, MIB - 1:
            assert words_at(start) == [(hashed(start + n, seed) + added) % 2**32 for n in range(3)]
        last = [(hashed(count - n, seed) + added) % 2**32 for n in (2, 1)]
        assert words_at(count - 2) == [*last, untouched]
    target("gpu.free(words)")


def test_entry_points_are_found_by_base_name(target):
    target("""
def look_up(name):
    address, status = ctypes.c_void_p(), ctypes.c_int()
    gpu.lib.cuGetProcAddress_v2(
        name, ctypes.byref(address), 12000, ctypes.c_uint64(0), ctypes.byref(status)
    )
    return address.value, status.value
free, total = ctypes.c_size_t(), ctypes.c_size_t()
get_info = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 2)(look_up(b"cuMemGetInfo")[0])
""")
    assert target("get_info(ctypes.byref(free), ctypes.byref(total))") == 0
    assert target("total.value") == target("gpu.memory()[1]")
    assert target("look_up(b'cuNoSuchCall')") == (None, 1)
