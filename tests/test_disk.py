"""Images that are smaller than the GPU memory they stand for, and images on disk."""

import os
import re
import resource
import signal
import stat
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from support.compiler import PROGRAMS, build_library
from support.kernels import wait_for_exit
from support.target import MIB, TargetError, wait_until

from ipy_ckpt import procfs
from ipy_ckpt.control import DiskOrder

SIZE = 96 * MIB
ON_DISK = SIZE + 2 * MIB  # one more chunk holds the module; the context is zeros
DENSE = """
checked = size
gpu.fill(data, size // 4, 7)
expected = digest()
"""
TO_DISK = "str(ipy_ckpt.freeze(to='disk'))"
TIGHT = {"IPY_CKPT_MAX_IMAGE_RAM": "48MiB"}


@pytest.fixture
def dense(lab):
    """Starts a script whose GPU data is all checked, and does not compress."""

    def start(size=SIZE, **environ):
        script = lab.script(**environ).load(size)
        script(DENSE)
        return script

    return start


@pytest.fixture
def stalling(dense, lab):
    """A script, and a context manager in which one kind of call to its disk does not return."""

    @contextmanager
    def stalled(call):
        (lab.home / call).touch()
        yield
        (lab.home / call).unlink()
        wait_until(lambda: script.page.shim.disk_done == script.page.shim.disk_ordered)

    library = build_library(lab.home / "stalls.so", PROGRAMS / "stalling_disk.c", "-ldl")
    script = dense(LD_PRELOAD=str(library), STALLS=str(lab.home), IPY_CKPT_DISK_TIMEOUT="1.5s")
    return script, stalled


def image_file(process, lab):
    """The file has no name but this one."""
    files = procfs.descriptors(process.pid).items()
    found = [number for number, path in files if path.startswith(str(lab.disk))]
    return Path(f"/proc/{process.pid}/fd/{found[0]}") if found else None


def flip_a_bit(file):
    with file.open("r+b", buffering=0) as opened:
        byte = os.pread(opened.fileno(), 1, 20 * MIB + 5)[0]
        os.pwrite(opened.fileno(), bytes([byte ^ 1]), 20 * MIB + 5)
        os.fsync(opened.fileno())


def resident(process):
    return procfs.status_bytes(process.pid, "RssAnon")


@contextmanager
def writes_failing_past(process, size):
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))
    yield
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)


@pytest.mark.parametrize("settings", [{}, {"IPY_CKPT_HUGE_PAGES": "off"}])
def test_zeros_take_no_memory_and_come_back_as_zeros(dense, settings):
    script = dense(**settings)
    script("gpu.memset32(data + (8 << 20), 0, (80 << 20) // 4)")
    script("gpu.write(data + (50 << 20) + 12345, b'x'); expected = digest()")
    before = resident(script)
    script("ipy_ckpt.freeze().changed")
    assert 16 * MIB < script("ipy_ckpt.status().host_bytes") <= 28 * MIB
    wait_until(lambda: resident(script) - before < 32 * MIB)
    assert script.whole()


@pytest.mark.parametrize("preloaded", [True, False])
def test_the_magic_parks_on_disk_and_the_file_goes_with_the_kernel(lab, preloaded):
    kernel = lab.kernel(preloaded).load(SIZE)
    kernel.run(DENSE)
    before = resident(kernel)
    assert f"is on disk, in {lab.disk}" in kernel.run("%gpu_freeze --to disk").text
    assert "0 MiB in RAM, 98 MiB on disk" in kernel.run("%gpu_status").text
    assert resident(kernel) - before < 16 * MIB
    facts = image_file(kernel, lab).stat()
    assert (stat.S_IMODE(facts.st_mode), facts.st_nlink) == (0o600, 0)
    assert kernel.whole()

    kernel.run("%gpu_freeze\n%gpu_freeze --to DISK")
    assert kernel.page.shim.disk_bytes == ON_DISK
    helper = kernel.helper_pid
    os.kill(kernel.pid, signal.SIGKILL)
    wait_for_exit(helper)
    assert list(lab.disk.iterdir()) == []


def test_a_forked_child_does_not_keep_the_file(dense, lab):
    script = dense(16 * MIB)
    script(TO_DISK)
    held = f"any({str(lab.disk)!r} in p for p in ipy_ckpt.procfs.descriptors(os.getpid()).values())"
    assert script(held)
    assert script(f"if not (child := os.fork()): os._exit({held})\nos.waitpid(child, 0)[1]") == 0


def test_parking_again_writes_only_what_changed(dense):
    script = dense()
    script("early = gpu.alloc(4 << 20)")
    script(TO_DISK)
    assert script.page.shim.written_bytes >= SIZE
    script("gpu.add(data + (40 << 20), 1, 1); expected = digest()")
    script(TO_DISK)
    assert script.page.shim.written_bytes == 2 * MIB

    # Whichever end of the image these lie at, one of them moves all the rest.
    script("gpu.free(early); late = gpu.alloc(6 << 20); gpu.fill(late, 6 << 18, 9)")
    script(TO_DISK)
    assert 6 * MIB <= script.page.shim.written_bytes <= 10 * MIB
    assert script.whole()


def test_a_file_that_was_touched_meanwhile_is_not_trusted(dense, lab):
    script = dense()
    script(TO_DISK)
    assert script.whole()
    flip_a_bit(image_file(script, lab))
    script(TO_DISK)
    assert script.page.shim.written_bytes >= SIZE
    assert script.whole()


def test_only_what_compresses_is_compressed(dense, lab):
    script = dense(32 * MIB)
    script("for n in range(8): gpu.memset32(data + n * (2 << 20), n + 1, 1 << 19)")
    script("expected = digest()")
    script(TO_DISK)
    assert 16 * MIB < script.page.shim.written_bytes < 17 * MIB
    assert image_file(script, lab).stat().st_blocks * 512 < 18 * MIB
    assert script.whole()


def test_an_image_larger_than_ram_allows_streams_both_ways(dense):
    script = dense(256 * MIB, **TIGHT)
    script("ipy_ckpt.status().gated")
    before = resident(script)
    for call, state, said in (("freeze", "frozen", "RAM is short"), ("thaw", "running", "Thawed")):
        script.send(f"str(ipy_ckpt.{call}())")
        peak = 0
        while script.state != state:
            peak = max(peak, resident(script) - before)
            time.sleep(0.002)
        assert said in script.receive()
        assert 4 * MIB < peak < 112 * MIB, call
    assert script.whole()
    with pytest.raises(TargetError, match="max_image_ram allows 48 MiB"):
        script("ipy_ckpt.freeze(to='ram')")


def test_a_driver_whose_staging_is_missed_is_never_asked_to_stream(dense, lab):
    script = dense(**TIGHT)
    with lab.fault("staging-missed"):
        with pytest.raises(TargetError, match="Nor can it go to disk: this driver stages"):
            script("ipy_ckpt.freeze()")
        script("del os.environ['IPY_CKPT_MAX_IMAGE_RAM']")
        assert "The image stays in RAM" in script(TO_DISK)
    assert script.whole()


def test_a_place_that_cannot_hold_the_image_is_refused_before_the_freeze(dense, lab):
    script = dense()
    for directory, cause in (("/dev/shm", "is a tmpfs"), ("/no/such", "No such file")):
        script(f"os.environ['IPY_CKPT_DISK_DIR'] = {directory!r}")
        with pytest.raises(TargetError, match=f"FreezeRefused.*{cause}.*disk_dir"):
            script(TO_DISK)
    script(f"os.environ['IPY_CKPT_DISK_DIR'] = {str(lab.disk)!r}")
    with writes_failing_past(script, 10 * MIB):
        with pytest.raises(TargetError, match=r"FreezeRefused.*has no room.*Free some space"):
            script(TO_DISK)
        assert script.state == "running"
        script("ipy_ckpt.freeze().changed")
        with pytest.raises(TargetError, match=r"It stays frozen in RAM.*has no room"):
            script(TO_DISK)
    assert image_file(script, lab) is None
    assert "is on disk" in script(TO_DISK)
    assert script.whole()


def test_a_write_error_leaves_the_image_in_ram(dense, lab):
    script = dense()
    switch = lab.set_fault("slow-checkpoint")
    script.send(TO_DISK)
    lab.wait_for_step(script, "checkpoint")  # the space has been reserved
    with writes_failing_past(script, 20 * MIB):
        switch.unlink()
        assert "of it stays in RAM. Nothing is lost" in script.receive()
    assert script.page.shim.resident_bytes >= SIZE - 20 * MIB
    assert script.whole()


def test_with_no_ram_to_fall_back_on_a_write_error_waits_and_says_so(dense, lab):
    script = dense(**TIGHT)
    script(TO_DISK)  # shows that this driver streams, so no scratch process meets the switch
    script("gpu.fill(data, size // 4, 8); expected = digest()")
    switch = lab.set_fault("slow-checkpoint")
    script.send(TO_DISK)
    lab.wait_for_step(script, "checkpoint")
    with writes_failing_past(script, 0):
        switch.unlink()
        wait_until(lambda: script.page.shim.disk_error and script.page.shim.copied_bytes > 32 * MIB)
        assert script.state == "freezing"
        assert script.page.shim.copied_bytes < 48 * MIB  # which must hold what is faulted ahead too
    assert "98 MiB of the image is on disk" in script.receive()
    assert script.whole()


@pytest.mark.parametrize("settings", [{}, TIGHT])
def test_a_damaged_file_is_reported_and_never_restored(dense, lab, settings):
    script = dense(**settings)
    script(TO_DISK)
    restores = script.page.shim.restores
    flip_a_bit(image_file(script, lab))
    with pytest.raises(TargetError, match=r"is damaged.*still frozen"):
        script("ipy_ckpt.thaw()")
    assert (script.state, script.page.shim.restores) == ("frozen", restores)
    flip_a_bit(image_file(script, lab))  # as if the disk had misread it only once
    assert script.whole()


def test_what_was_read_does_not_go_back_to_a_file_that_failed(dense, lab):
    script = dense()
    script(TO_DISK)
    flip_a_bit(image_file(script, lab))
    with pytest.raises(TargetError, match="is damaged"):
        script("ipy_ckpt.thaw()")
    for _ in range(3):  # the helper looks for work after each request
        script("ipy_ckpt.freeze().changed")
    assert script.page.shim.disk_order == DiskOrder.READ


def test_a_held_call_does_not_wait_for_ever_on_a_damaged_file(lab):
    kernel = lab.kernel().load(SIZE)
    kernel.run(DENSE + "%gpu_freeze --to disk")
    os.truncate(image_file(kernel, lab), 30 * MIB)
    output = kernel.attempt("gpu.synchronize()")
    assert output.error == "CudaError"
    assert "was damaged, so that state is lost" in output.text
    assert (kernel.state, kernel.value("size")) == ("failed", SIZE)


def test_damage_after_the_check_never_passes_for_a_good_restore(dense, lab):
    script = dense(**TIGHT)
    script(TO_DISK)
    with lab.fault("slow-restore"):
        script.send("ipy_ckpt.thaw()")
        lab.wait_for_step(script, "restore")
        os.truncate(image_file(script, lab), 70 * MIB)
    with pytest.raises(TargetError, match="was damaged, so that state is lost"):
        script.receive()
    assert script.state == "failed"


@pytest.mark.parametrize("step", ["checkpoint", "restore"])
def test_a_helper_killed_while_streaming_loses_nothing(dense, lab, step):
    script = dense(**TIGHT)
    script(TO_DISK)
    script("gpu.fill(data, size // 4, 8); expected = digest()")
    with lab.fault(f"slow-{step}"):
        script.send(f"{TO_DISK}, ipy_ckpt.thaw().changed")
        lab.wait_for_step(script, step)
        os.kill(script.helper_pid, signal.SIGKILL)
    said, thawed = script.receive()
    assert "98 MiB of the image is on disk" in said
    assert thawed
    assert script.whole()


def test_an_idle_image_moves_to_disk_and_is_read_ahead_when_its_owner_returns(lab):
    kernel = lab.kernel(IPY_CKPT_DISK_AFTER="0.3s").load(SIZE)
    kernel.run(DENSE + "%gpu_freeze")
    shim = kernel.page.shim
    wait_until(lambda: shim.disk_bytes == ON_DISK)
    kernel.run("%env IPY_CKPT_DISK_AFTER=off")
    wait_until(lambda: shim.disk_bytes == 0)

    kernel.run("%gpu_freeze --to disk")
    assert (shim.disk_bytes, shim.written_bytes) == (ON_DISK, 0)
    kernel.client.complete("dig")
    wait_until(lambda: shim.disk_bytes == 0)
    assert kernel.state == "frozen"
    assert kernel.whole()


def test_an_image_on_disk_can_be_searched_and_poked_but_only_from_inside(dense, lab):
    script = dense()
    script("from ipy_ckpt import anatomy; gpu.write(data + (7 << 20), b'a needle')")
    script(TO_DISK)
    script("image = anatomy.image(); [offset] = image.find(b'a needle')")
    assert script.page.shim.disk_bytes == ON_DISK
    with pytest.raises(TargetError, match="is on disk"):
        lab.start(f"from ipy_ckpt import anatomy; anatomy.image({script.pid})")
    script("_ = image.poke(offset, b'a needle', b'a thread')")
    script(TO_DISK)
    assert script("gpu.read(data + (7 << 20), 8)") == b"a thread"


def test_the_commands_move_a_kernel_to_disk_and_show_it_there(dense, lab):
    script = dense()

    def command(*words):
        line = [sys.executable, "-m", "ipy_ckpt", *words]
        return subprocess.run(line, env=lab.environ, capture_output=True, text=True).stdout

    assert "98 MiB of the image is on disk" in command("freeze", "--to", "disk", str(script.pid))
    wait_until(lambda: re.search(r"ON DISK.*\n.* frozen .* 98 MiB", command("ps")))
    assert re.search(rf"ipy_ckpt_disk_bytes\S* {ON_DISK}\n", command("metrics"))
    assert script.whole()


SILENT = "has not answered for 1.50 s. Nothing is lost"


def test_a_disk_that_stalls_in_a_reservation_refuses_freezes_and_holds_up_no_thaw(stalling, lab):
    script, stalled = stalling
    script("ipy_ckpt.freeze().changed")
    with stalled("fallocate"):
        with pytest.raises(TargetError, match=f"stays frozen in RAM.*{SILENT}"):
            script(TO_DISK)
        os.kill(script.page.python.helper_pid, signal.SIGKILL)
        assert script.whole()
        for freeze in TO_DISK, "ipy_ckpt.freeze()":
            with pytest.raises(TargetError, match=f"FreezeRefused.*{SILENT}"):
                script(freeze)
    assert script.page.shim.has_file
    assert image_file(script, lab).stat().st_blocks * 512 < MIB  # what came late went back
    assert "is on disk" in script(TO_DISK)
    assert script.whole()


def test_a_disk_that_stalls_in_a_write_says_so_and_loses_nothing(stalling):
    script, stalled = stalling
    script("ipy_ckpt.freeze().changed")
    with stalled("pwritev2"):
        assert SILENT in script(TO_DISK)
        with pytest.raises(TargetError, match=SILENT):
            script("ipy_ckpt.thaw()")
    wait_until(lambda: not script("ipy_ckpt.status().notes"))
    script(TO_DISK)
    assert script.page.shim.disk_bytes == ON_DISK
    assert script.whole()


def test_a_disk_that_stalls_in_a_read_says_so_and_loses_nothing(stalling):
    script, stalled = stalling
    script(TO_DISK)
    with stalled("pread"), pytest.raises(TargetError, match=SILENT):
        script("ipy_ckpt.thaw()")
    assert script.whole()


def test_a_disk_that_stalls_in_mid_stream_is_named_in_the_log(stalling):
    script, stalled = stalling
    script(f"import os; os.environ.update({TIGHT})")
    with stalled("pwritev2"):
        script.send("ipy_ckpt.freeze().changed")
        wait_until(lambda: SILENT in script.log.read_text())
    assert script.receive()
    assert script.whole()


def test_a_disk_that_is_slow_to_give_space_back_has_not_stalled(stalling, lab):
    script, _ = stalling
    # Each chunk differs and compresses, so each has a hole punched after it.
    script("for n in range(size >> 21): gpu.memset32(data + (n << 21), n + 1, 1 << 19)")
    script("expected = digest()")
    (lab.home / "slow").touch()
    assert "had to be written" in script(TO_DISK)
    assert script.whole()
