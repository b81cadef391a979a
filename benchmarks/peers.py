"""Compares ipy-ckpt with the other ways of leaving a GPU, in one run, verifying the data each time.

    python benchmarks/peers.py --output peers.json [--workloads 1GiB,8GiB,32GiB,64GiB,model]
    python benchmarks/peers_report.py peers.json --chart peers.png

Needs an idle GPU, torch, transformers and torch_memory_saver. It takes 7 to 11 minutes.
"""

import argparse
import json
import multiprocessing
import os
import signal
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from statistics import median
from unittest.mock import patch

from ipy_ckpt import procfs, shim
from ipy_ckpt.cli.speed import driver_alone, hardware
from ipy_ckpt.driver import nvml
from ipy_ckpt.units import parse_size

LATER_CYCLES = 3


def call(name, *arguments):
    import contenders

    return getattr(contenders, name)(*arguments)


class Contender:
    """A fresh process, so that a first cycle really is one."""

    def __init__(self, workload, surroundings=None, with_saver=False):
        self._workload = workload
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        with surroundings or nullcontext():
            self.prepared = self._pool.submit(call, "prepare", workload, with_saver)

    def __call__(self, name, *arguments):
        return self._pool.submit(call, name, *arguments).result()

    def __enter__(self):
        self.pid = self.prepared.result()
        self.data_bytes = self("hold", self._workload)
        self._resident = procfs.status_bytes(self.pid, "VmRSS")
        return self

    def __exit__(self, *_):
        os.kill(self.pid, signal.SIGKILL)  # quicker than freeing everything in order
        self._pool.shutdown()

    def holdings(self):
        rows = [device.processes().get(self.pid, 0) for device in nvml.devices()]
        grown = procfs.status_bytes(self.pid, "VmRSS") - self._resident
        return {"gpu_left": sum(rows), "host_held": grown}

    def cycle(self, away, back):
        freeze, holdings = self("timed", away), self.holdings()
        return self.verified({"freeze": freeze, "thaw": self("timed", back), **holdings})

    def verified(self, sample):
        if not self("is_whole"):
            raise SystemExit("The data changed in a cycle.")
        return sample


def medians(samples):
    return {name: median(sample[name] for sample in samples) for name in samples[0]}


def with_shim(contender, quick):
    def cycle():
        contender("wait_for_release")
        return contender.cycle("freeze", "thaw")

    contender("start_helper")
    yield "ipy-ckpt, first cycle", cycle()
    yield "ipy-ckpt", medians([cycle() for _ in range(LATER_CYCLES)])
    if quick:
        return
    contender("set_environment", {"IPY_CKPT_COPY_THREADS": "0"})
    yield "pre-faulting only", cycle()
    contender("wait_for_release")
    holdings = {}
    times = driver_alone.cycle(contender.pid, lambda: holdings.update(contender.holdings()))
    sample = {"freeze": times["freeze_seconds"], "thaw": times["thaw_seconds"], **holdings}
    yield "driver alone", contender.verified(sample)


def with_torch_alone(contender, quick):
    if not quick:
        yield ".cpu() and back", contender.cycle("to_cpu", "from_cpu")
    out, back = contender("pinned_copy")
    yield "pinned copy (the limit)", {"freeze": out, "thaw": back}


def with_saver(contender, quick):
    yield "torch_memory_saver, first cycle", contender.cycle("pause", "resume")
    later = [contender.cycle("pause", "resume") for _ in range(LATER_CYCLES)]
    yield "torch_memory_saver", medians(later)


def main():
    from torch_memory_saver import configure_subprocess

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workloads", default="1GiB,8GiB,32GiB,64GiB,model")
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--quick", action="store_true", help="only ipy-ckpt and the pinned copy")
    options = parser.parse_args()
    races = []
    for name in options.workloads.split(","):
        workload = name if name == "model" else parse_size(name)
        preloading = patch.dict(os.environ, shim.preloading(os.environ))
        races += [
            (name, with_shim, Contender(workload, preloading)),
            (name, with_torch_alone, Contender(workload)),
        ]
        if not options.quick:
            saver = Contender(workload, configure_subprocess(), with_saver=True)
            races.append((name, with_saver, saver))
    for _, _, contender in races:
        contender.prepared.result()  # so that no import competes with a measurement

    report = {"hardware": asdict(hardware.describe(nvml.devices()[0].name)), "rows": []}
    for name, race, contender in races:
        with contender:
            for method, sample in race(contender, options.quick):
                row = {"workload": name, "data": contender.data_bytes, "method": method, **sample}
                print(f"{name}, {method}: {row['freeze']:.3f} + {row['thaw']:.3f} s", flush=True)
                report["rows"].append(row)
                options.output.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
