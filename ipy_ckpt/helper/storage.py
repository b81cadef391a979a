"""Chooses between RAM and disk for a new image, and makes sure of the space before the freeze."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from ipy_ckpt import host, shim
from ipy_ckpt.control import ControlPage, DiskOrder, Phase
from ipy_ckpt.driver import nvml
from ipy_ckpt.errors import CheckpointError, FreezeRefused
from ipy_ckpt.helper import checks, room
from ipy_ckpt.helper.disk import Disk, Stalled
from ipy_ckpt.helper.stepper import Cancelled
from ipy_ckpt.settings import Settings
from ipy_ckpt.units import MIB, format_size

SMALLEST_WINDOW = 32 * MIB
_LARGEST_WINDOW = 512 * MIB
_OVERHEAD = 64 * MIB  # of the driver and of the threads that write
_DRIVERS_SEEN_STAGING = (580,)
_TRIAL = """
import os, sys
sys.path[:] = {path!r}
import ipy_ckpt, ipy_ckpt.driver.cuda, ipy_ckpt.process
ipy_ckpt.driver.cuda.Gpu()
ipy_ckpt.freeze()
page = ipy_ckpt.process.this_process().page.shim
print(page.copied_bytes > 0.9 * page.staged_bytes, flush=True)
os._exit(0)
"""


class Storage:
    def __init__(self, pid: int, page: ControlPage) -> None:
        self.disk = Disk(page)
        self._pid = pid
        self._page = page
        self._streams: bool | None = None

    @contextmanager
    def turn_at_host_memory(
        self, settings: Settings, cancelled: Callable[[], bool]
    ) -> Iterator[None]:
        """Freezes that each find enough host memory could still exhaust it between them."""
        patience = room.Patience()
        with ExitStack() as stack:
            while self._host_memory_is_scarce(settings):
                with suppress(room.NotYet):
                    wait = partial(patience.lasts, settings.turn_timeout)
                    stack.enter_context(room.turn(["nvidiactl"], wait, ""))
                    break
                if cancelled() or not patience.lasts(2 * settings.turn_timeout):
                    raise Cancelled("Not frozen: /dev/nvidiactl is not to be had. Try again.")
                time.sleep(0.02)
            yield

    def ram_allowance(self, settings: Settings, reserve: int = 0, spoken_for: int = 0) -> int:
        """The most RAM that the image may safely take, counting what it has now."""
        fields = self._page.shim
        ours = fields.resident_bytes + fields.releasing_bytes + fields.spare_bytes
        available = host.memory_headroom(self._pid, reserve=reserve).size + ours - _OVERHEAD
        available -= spoken_for
        return max(0, min(available, settings.max_image_ram or available))

    def ram_shortage(self, image: int, exact: bool, settings: Settings, reserve: int) -> str | None:
        try:
            checks.require_host_memory(self._pid, self._page, image, exact, reserve)
        except FreezeRefused as refusal:
            return str(refusal).removeprefix("Not frozen: ")
        if settings.max_image_ram and image > settings.max_image_ram:
            return (
                f"the image needs {format_size(image)} of host memory and max_image_ram allows "
                f"{format_size(settings.max_image_ram)}. Delete tensors, or raise that setting."
            )
        return None

    def prepare_disk(self, image: int, shortage: str | None, settings: Settings) -> None:
        """A checkpoint cannot be undone halfway, so whatever could stop one is ruled out here."""
        try:
            if settings.fault_threads == 0:
                raise CheckpointError("fault_threads is 0, which turns the staging off. Unset it.")
            allowance = self.ram_allowance(settings)
            if allowance < SMALLEST_WINDOW:
                least = format_size(SMALLEST_WINDOW + _OVERHEAD)
                raise CheckpointError(f"even that takes {least} of host memory. Free some first.")
            if shortage and not self._driver_streams():
                raise CheckpointError(
                    "this driver stages its image in a way that ipy-ckpt cannot stream."
                )
            self.disk.reserve(image + image // 100 + 16 * MIB, settings.disk_dir)
        except CheckpointError as error:
            also = f"{shortage} Nor can it go to disk: " if shortage else "it cannot go to disk: "
            raise checks.refuse(f"{also}{error}") from None
        fields = self._page.shim
        fields.resident_limit = allowance
        fields.stream_window = max(SMALLEST_WINDOW, min(_LARGEST_WINDOW, allowance // 2))

    @contextmanager
    def unreserving_on_failure(self) -> Iterator[None]:
        try:
            yield
        finally:
            fields = self._page.shim
            if fields.to_disk and not (self._page.phase is Phase.FROZEN and fields.staged_bytes):
                with suppress(Stalled):
                    self.disk.begin(DiskOrder.TRIM)

    def _host_memory_is_scarce(self, settings: Settings) -> bool:
        on_all_gpus = sum(device.memory().used for device in nvml.devices())
        headroom = host.memory_headroom(self._pid, reserve=settings.host_reserve)
        return headroom.size < on_all_gpus * 1.1

    def _driver_streams(self) -> bool:
        """If the shim missed the staging call, the driver would take all that memory at once."""
        fields = self._page.shim
        if fields.copied_bytes > 0.9 * fields.staged_bytes > 0:
            return True
        if self._streams is None:
            self._streams = _streams_in_a_scratch_process()
        return (
            nvml.driver_branch() in _DRIVERS_SEEN_STAGING
            if self._streams is None
            else self._streams
        )


def _streams_in_a_scratch_process() -> bool | None:
    """None if there is no room to try."""
    plain = {"DISK_FALLBACK": "off", "MAX_IMAGE_RAM": "0", "ALLOCATION_TIMEOUT": "0"}
    environ = shim.preloading(os.environ) | {f"IPY_CKPT_{k}": v for k, v in plain.items()}
    command = [sys.executable, "-I", "-S", "-c", _TRIAL.format(path=sys.path)]
    with suppress(OSError, subprocess.SubprocessError):
        trial = subprocess.run(command, env=environ, capture_output=True, timeout=60, check=True)
        return trial.stdout.strip() == b"True"
    return None
