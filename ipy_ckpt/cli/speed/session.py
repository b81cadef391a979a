"""One run of the benchmark, from start to report."""

from dataclasses import asdict, dataclass
from typing import Any

from ipy_ckpt import host, native, settings
from ipy_ckpt.cli import output
from ipy_ckpt.cli.scratch.worker import Worker
from ipy_ckpt.cli.speed import cycles, hardware, overhead, sizes
from ipy_ckpt.driver import nvml
from ipy_ckpt.errors import CheckpointError


@dataclass(frozen=True)
class Report:
    simulated: bool
    hardware: hardware.Hardware
    data: str
    """What held the data."""
    changed_settings: dict[str, Any]
    sizes: list[cycles.SizeResult]
    left_out: list[str]
    launches: overhead.Launches
    running: overhead.Running


def measure(wanted: list[int] | None, repeats: int, slow_repeats: int) -> Report:
    _require_driver()
    with Worker() as worker:
        opened = worker.ask("open", True)
        _start_helper(worker)
        chosen, left_out = sizes.choose(wanted, worker.ask("free_bytes"), worker.pid)
        output.progress(f"Timing kernel launches on {opened['gpu']}, with {opened['data']}.")
        launches, shim_bytes = _beside_plain_processes(worker)
        results = [cycles.measure(worker, size, repeats, slow_repeats) for size in chosen]
        output.progress("Watching the idle helper and shim.")
        running = overhead.running(worker, shim_bytes)
    return Report(
        simulated=native.simulating(),
        hardware=hardware.describe(opened["gpu"]),
        data=opened["data"],
        changed_settings=_changed_settings(),
        sizes=results,
        left_out=left_out,
        launches=launches,
        running=running,
    )


def _start_helper(worker: Worker) -> None:
    if not worker.ask("start_helper"):
        raise CheckpointError("The shim did not gate libcuda. Run `ipy-ckpt doctor`.")


def _beside_plain_processes(worker: Worker) -> tuple[overhead.Launches, int]:
    """The cost of a launch, and the shim's memory."""
    count = overhead.processes_a_side(
        min(worker.ask("free_bytes"), host.memory_headroom(worker.pid).size)
    )
    with (
        overhead.companions(preloaded=True, count=count - 1) as gated,
        overhead.companions(preloaded=False, count=count) as plain,
    ):
        for each in gated + plain:
            each.receive()
        for each in gated:
            _start_helper(each)
        launches = overhead.launches([worker, *gated], plain)
        return launches, overhead.resident(worker.pid) - overhead.resident(plain[0].pid)


def _require_driver() -> None:
    try:
        nvml.driver_version()
    except nvml.NvmlError as error:
        advice = "" if native.simulating() else " To try this without a GPU, add --simulate."
        raise CheckpointError(f"{error}{advice}") from None


def _changed_settings() -> dict[str, Any]:
    defaults = asdict(settings.Settings())
    return {key: value for key, value in asdict(settings.load()).items() if value != defaults[key]}
