"""What the shim and the helper cost a kernel that is just running."""

import os
import random
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from statistics import median

import psutil

from ipy_ckpt import native, procfs
from ipy_ckpt.cli.scratch.worker import Worker
from ipy_ckpt.control import ControlPage
from ipy_ckpt.units import GIB

_LAUNCHES_A_ROUND = 200  # too few to fill the driver's queue, so that the CPU's cost is what shows
_ROOM_A_PROCESS = GIB  # on the GPU and on the host
_SETTLING = 0.5  # the helper takes a last look once the GPU has gone quiet


@dataclass(frozen=True)
class Launches:
    """Seconds for one launch, over `rounds` rounds in each process."""

    rounds: int
    gated_median: float
    plain_median: float
    gated_minimum: float
    plain_minimum: float
    overhead_percent: float
    """Of the medians, which are over the processes' own medians."""
    noise_percent: float
    """The same figure between the slowest and the fastest process with no shim."""


@dataclass(frozen=True)
class Running:
    helper_bytes: int
    shim_bytes: int
    """The preloaded process's resident memory less the plain one's, at the same stage."""
    idle_seconds: float
    idle_cpu_seconds: float


def resident(pid: int) -> int:
    return procfs.status_bytes(pid, "VmRSS")


@contextmanager
def companions(*, preloaded: bool, count: int) -> Iterator[list[Worker]]:
    """Workers that are making their contexts: all at once, as importing torch is slow."""
    with ExitStack() as stack:
        workers = [stack.enter_context(Worker(preloaded=preloaded)) for _ in range(count)]
        for worker in workers:
            worker.send("open", True)
        yield workers


def processes_a_side(room: int) -> int:
    """Two alike can differ by 2% in the cost of a launch, which is as much as we look for."""
    return 2 if native.simulating() else max(2, min(4, room // (2 * _ROOM_A_PROCESS)))


def launches(gated: list[Worker], plain: list[Worker]) -> Launches:
    times: dict[Worker, list[float]] = {worker: [] for worker in gated + plain}
    for worker in times:  # before pinning, which any thread that this starts would inherit
        worker.ask("time_launches", _LAUNCHES_A_ROUND)
    deadline = time.monotonic() + _window()
    with _on_one_core(*(worker.pid for worker in times)):
        while not times[gated[0]] or time.monotonic() < deadline:
            for worker in random.sample(list(times), len(times)):
                times[worker].append(worker.ask("time_launches", _LAUNCHES_A_ROUND))
    with_gate, without = ([median(times[worker]) for worker in side] for side in (gated, plain))
    return Launches(
        rounds=len(times[gated[0]]),
        gated_median=median(with_gate),
        plain_median=median(without),
        gated_minimum=min(min(times[worker]) for worker in gated),
        plain_minimum=min(min(times[worker]) for worker in plain),
        overhead_percent=100 * (median(with_gate) / median(without) - 1),
        noise_percent=100 * (max(without) / min(without) - 1),
    )


def running(worker: Worker, shim_bytes: int) -> Running:
    """Measured after the cycles, so that it shows anything that they left behind."""
    page = ControlPage.of_process(worker.pid)
    assert page is not None
    helper = page.python.helper_pid
    time.sleep(_SETTLING)
    before = _cpu_seconds(worker.pid, helper)
    time.sleep(_window())
    after = _cpu_seconds(worker.pid, helper)
    return Running(
        helper_bytes=resident(helper),
        shim_bytes=shim_bytes,
        idle_seconds=_window(),
        idle_cpu_seconds=sum(used - before.get(thread, 0) for thread, used in after.items()),
    )


def _window() -> float:
    return 0.3 if native.simulating() else 3.0  # a simulated figure is not worth waiting for


@contextmanager
def _on_one_core(*pids: int) -> Iterator[None]:
    allowed = os.sched_getaffinity(0)
    for pid in pids:
        os.sched_setaffinity(pid, {max(allowed)})
    try:
        yield
    finally:
        for pid in pids:  # the helper counts its threads from this mask
            os.sched_setaffinity(pid, allowed)


def _cpu_seconds(kernel: int, helper: int) -> dict[int, float]:
    """By thread: all of the helper's, and the shim's in the kernel."""
    used = {}
    for pid, prefix in ((helper, ""), (kernel, "ckpt-")):
        names = procfs.thread_names(pid)
        for thread in psutil.Process(pid).threads():
            if names.get(thread.id, "").startswith(prefix):
                used[thread.id] = thread.user_time + thread.system_time  # in ticks of 10 ms
                with suppress(OSError):  # exact, where Linux was built with it
                    nanoseconds = procfs.read(pid, f"task/{thread.id}/schedstat").split()[0]
                    used[thread.id] = int(nanoseconds) / 1e9
    return used
