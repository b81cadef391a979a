"""The image's buffer: how it is made, copied, hidden from children and given back."""

import os

import pytest
from support.target import MIB, wait_until

from ipy_ckpt import procfs
from ipy_ckpt.control import LINK_TARGET, ControlPage

SIZE = 60 * MIB
IMAGE = SIZE + 4 * MIB  # with the context
SLEEPERS = {"ckpt-orders", "ckpt-watch"}
THREADS = {"IPY_CKPT_COPY_THREADS": "3", "IPY_CKPT_FAULT_THREADS": "3"}
FILL_ALL = "checked = size; gpu.fill(data, size // 4, 7); expected = digest()"


def resident(process):
    return procfs.status_bytes(process.pid, "RssAnon")


def our_threads(process):
    return {name for name in procfs.thread_names(process.pid).values() if name.startswith("ckpt-")}


@pytest.mark.parametrize("preloaded", [True, False])
@pytest.mark.parametrize("switch", ["none", "staging-fixed"])
def test_the_image_is_staged_copied_and_given_back(lab, switch, preloaded):
    lab.set_fault(switch)
    script = lab.script(preloaded, **THREADS).load(SIZE)
    script(FILL_ALL)
    before = resident(script)
    assert script("ipy_ckpt.freeze().accelerated")
    fields = script.page.shim
    assert IMAGE <= fields.copied_bytes <= fields.staged_bytes < IMAGE + MIB
    assert IMAGE - 8 * MIB < resident(script) - before < IMAGE + 8 * MIB
    wait_until(lambda: our_threads(script) == SLEEPERS)
    assert script("ipy_ckpt.thaw().accelerated")
    assert fields.copied_bytes >= IMAGE
    wait_until(lambda: our_threads(script) == SLEEPERS)
    assert resident(script) < before + 8 * MIB
    assert script.whole()


def test_a_missed_staging_call_works_and_says_so(lab):
    lab.set_fault("staging-missed")
    script = lab.script().load(SIZE)
    assert "It ran unaccelerated" in script("result = ipy_ckpt.freeze(); str(result)")
    assert not script("result.accelerated")
    assert script("ipy_ckpt.status().host_bytes") > SIZE
    assert script.whole()


def test_no_fault_threads_leaves_the_driver_alone_without_complaint(lab):
    script = lab.script(IPY_CKPT_FAULT_THREADS="0").load()
    assert script("result = ipy_ckpt.freeze(); result.accelerated, result.notes") == (False, ())
    assert script.whole()


def test_a_spare_buffer_is_kept_only_on_request(lab):
    kernel = lab.kernel(**THREADS).load(SIZE)
    fields, before = kernel.page.shim, resident(kernel)
    assert not fields.spare_bytes
    kernel.run("%env IPY_CKPT_KEEP_BUFFER=on\n%gpu_status")
    wait_until(lambda: resident(kernel) > before + SIZE)
    for switch in "none", "staging-fixed":
        with lab.fault(switch):
            kernel.run("grown = gpu.alloc(4 << 20)\n%gpu_freeze")
            assert not fields.spare_bytes
            assert resident(kernel) < before + IMAGE + SIZE // 2  # the spare became the image
            assert kernel.whole()
        wait_until(
            lambda: fields.spare_bytes >= IMAGE and "ckpt-release" not in our_threads(kernel)
        )
    kernel.run("%env IPY_CKPT_KEEP_BUFFER=off\n%gpu_status")
    assert not fields.spare_bytes
    wait_until(lambda: resident(kernel) < before + SIZE // 2)


def test_a_forked_child_gets_no_image_and_cannot_disturb_its_parent(lab):
    script = lab.script().load(SIZE)
    script(FILL_ALL)
    child = script("""
ipy_ckpt.freeze()
(report, reporting), (leave, leaving) = os.pipe(), os.pipe()
if (child := os.fork()) == 0:
    os.close(leaving)
    os.read(leave, 1)
    os.write(reporting, f"{error_of(gpu.synchronize)} {ipy_ckpt.thaw().state}".encode())
    os._exit(0)
os.close(reporting)
child
""")
    assert procfs.status_bytes(child, "RssAnon") < resident(script) - SIZE + 8 * MIB
    wait_until(lambda: ControlPage.of_process(child) is None)
    assert script("os.close(leaving); os.read(report, 99)") == b"3 no-context"
    assert script("os.waitpid(child, 0)[1]") == 0
    assert script.state == "frozen"
    assert script.whole()


def test_a_control_page_that_is_closed_while_we_look_counts_as_none(monkeypatch):
    closed = os.memfd_create("ipy-ckpt-control")
    listed = procfs.descriptors(os.getpid())
    assert listed[closed] == LINK_TARGET
    os.close(closed)
    monkeypatch.setattr(procfs, "descriptors", lambda pid: {closed: listed[closed]})
    assert ControlPage.of_process(os.getpid()) is None
