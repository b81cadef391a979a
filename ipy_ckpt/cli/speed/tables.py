"""The benchmark's report, for people."""

from collections.abc import Iterator

from ipy_ckpt.cli import output
from ipy_ckpt.cli.speed import sizes
from ipy_ckpt.cli.speed.session import Report
from ipy_ckpt.units import MIB, printable


def show(report: Report) -> None:
    output.print_table(
        "Freeze and thaw: medians, with the data verified after every cycle",
        ("data", "method", "cycles", "freeze", "thaw", "cycle", "speed-up"),
        _cycle_rows(report),
    )
    output.print_table(
        "Host memory in ipy-ckpt's worst cycle",
        ("data", "image", "peak", "image + 5% + 200 MiB", "given back in", "kept"),
        _memory_rows(report),
    )
    output.print_table("A running kernel", ("cost", "measured", "from"), _overhead_rows(report))
    for line in _remarks(report):
        output.console().print(printable(line, 1000), soft_wrap=True)


def _cycle_rows(report: Report) -> Iterator[tuple[str, ...]]:
    for result in report.sizes:
        for method, timing in result.methods.items():
            seconds = timing.freeze_seconds, timing.thaw_seconds, timing.cycle_seconds
            yield (
                sizes.label(result.data_bytes),
                method,
                str(len(timing.samples)),
                *(f"{figure:.3f} s" for figure in seconds),
                f"{timing.speedup:.2f}x",
            )


def _memory_rows(report: Report) -> Iterator[tuple[str, ...]]:
    for result in report.sizes:
        memory = result.host_memory
        yield (
            sizes.label(result.data_bytes),
            *map(_mib, (memory.image_bytes, memory.peak_bytes, memory.allowed_peak_bytes)),
            f"{memory.release_seconds:.2f} s",
            _mib(memory.kept_bytes),
        )


def _overhead_rows(report: Report) -> Iterator[tuple[str, ...]]:
    launches, running = report.launches, report.running
    yield (
        "a launch behind the gate",
        f"{launches.overhead_percent:+.1f}%",
        f"{launches.gated_median * 1e6:.2f} us against {launches.plain_median * 1e6:.2f} us, "
        f"medians of {launches.rounds} rounds; the ungated processes differ by up to "
        f"{launches.noise_percent:.1f}%",
    )
    yield (
        "memory",
        _mib(running.helper_bytes + running.shim_bytes),
        f"helper {_mib(running.helper_bytes)}, shim {_mib(running.shim_bytes)}",
    )
    yield (
        "idle CPU",
        f"{100 * running.idle_cpu_seconds / running.idle_seconds:.3f}% of a core",
        f"{running.idle_cpu_seconds * 1e3:.2f} ms in {running.idle_seconds:g} s",
    )


def _remarks(report: Report) -> Iterator[str]:
    machine = report.hardware
    yield f"GPU: {machine.gpu}, driver {machine.driver}. Data held through {report.data}."
    yield f"CPU: {machine.cpu}, {machine.cores} cores. Huge pages: {machine.huge_pages or 'none'}."
    yield from (f"Left out: {reason}" for reason in report.left_out)
    yield from (f"Setting: {key} = {value}" for key, value in report.changed_settings.items())
    if not all(result.accelerated for result in report.sizes):
        yield "ipy-ckpt ran unaccelerated. Run `ipy-ckpt doctor`."
    if report.simulated:
        yield "These figures are simulated, and say nothing about a GPU."


def _mib(size: int | None) -> str:
    return "unknown" if size is None else f"{round(size / MIB)} MiB"
