"""Moves a frozen kernel's image to disk when it belongs there, and back before it is needed."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from ipy_ckpt.control import DiskOrder, Phase
from ipy_ckpt.errors import CheckpointError
from ipy_ckpt.helper import disk, storage
from ipy_ckpt.helper.kernel import Kernel
from ipy_ckpt.helper.request import Request
from ipy_ckpt.settings import Settings
from ipy_ckpt.units import MIB, format_size

_POLL = 0.25  # only to follow the memory that is free: the shim rings when it is done
_RETURN_AFTER = 120.0
_RETRY_AFTER = 600.0
_VERIFIED_FOR = 60.0
_READING_SLACK = 32 * MIB


@dataclass
class _Image:
    """What we know of one image, until the next freeze or attempt to restore."""

    identity: tuple[float | None, int]
    visits_seen: int
    touched_at: float = field(default_factory=time.monotonic)
    written: bool = False
    """Nothing is left to write."""
    read_back: bool = False
    """It has come back since, so it is in no hurry to leave again."""
    verified_at: float = -math.inf
    read_failure: str | None = None
    times_damaged: int = 0
    retry_at: float = 0.0


class Spilling:
    """The shim carries out one order at a time; `_catch_up` takes note of how each one ended."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._disk = kernel.storage.disk
        self._requests: dict[Request, Callable[[list[str]], None]] = {}
        self._ordered: DiskOrder | None = None
        if self._disk.doing in (DiskOrder.READ, DiskOrder.WRITE):  # the others need no follow-up
            self._ordered = self._disk.doing
        self._image = _Image(self._identity(), kernel.page.python.visits)

    @property
    def failure(self) -> str | None:
        """Why the file could not be read, last time."""
        return self._image.read_failure

    def send_to_disk(
        self, settings: Settings, request: Request, answer: Callable[[list[str]], None]
    ) -> None:
        """Calls `answer`, with any remarks, once a frozen kernel is there."""
        if not self._kernel.page.shim.staged_bytes:
            answer(["The image stays in RAM: only an accelerated freeze can go to disk."])
            return
        if self._ordered is DiskOrder.READ or self._kernel.page.shim.disk_stop:
            self._disk.stop()  # now, or the reservation's outcome would be taken for that order's
        self._catch_up(settings)
        if self._ordered is not DiskOrder.WRITE:
            self._write()
        self._kernel.journal.belongs_on_disk = True
        self._kernel.save()
        self._requests[request] = answer

    def tick(self, settings: Settings, thaw_wanted: bool) -> float:
        try:
            return self._tick(settings, thaw_wanted)
        except disk.Stalled as stall:
            self._answer_requests(f"Not all of the image is on disk: {stall}")
            return _POLL

    def _tick(self, settings: Settings, thaw_wanted: bool) -> float:
        self._catch_up(settings)
        if self._disk.doing is None and self._kernel.journal.obstacle == self._disk.stall:
            self._kernel.journal.obstacle = None
            self._kernel.save()
        page, image, now = self._kernel.page, self._image, time.monotonic()
        if page.phase is not Phase.FROZEN or not page.shim.staged_bytes:
            return math.inf
        if self._ordered is not None:
            return self._follow(thaw_wanted)
        if page.python.visits != image.visits_seen or thaw_wanted:
            image.visits_seen, image.touched_at = page.python.visits, now
            worth_reading = settings.read_ahead and page.shim.disk_bytes and not self.failure
            if worth_reading and self._all_fits():
                self._read()
            return _POLL
        return self._write_when_due(now)

    def ready_to_thaw(self, settings: Settings) -> bool:
        """Whether all that is not in memory has just been verified. If not, that is under way."""
        shim = self._kernel.page.shim
        if self._ordered is DiskOrder.WRITE:
            self._disk.stop()
        if (failure := self._catch_up(settings)) is not None:
            if self._image.times_damaged > 1 and shim.held_waking:
                self._kernel.give_up_on_image(settings)  # a held call would wait for ever
                raise CheckpointError(self._kernel.loss)
            raise CheckpointError(failure)
        if self._ordered is None:
            # `disk_bytes` would miss a chunk that the checkpoint's movers are still writing.
            if not shim.has_slots or time.monotonic() - self._image.verified_at < _VERIFIED_FOR:
                if shim.disk_bytes:
                    self._disk.stop()  # the restore would wait for a reservation, without a timeout
                self._limit_memory(streaming=True)
                return True
            self._read()
        self._disk.require_progress()
        if not self._kernel.journal.loading:
            self._kernel.journal.loading = True
            self._kernel.save()
        return False

    def _follow(self, thaw_wanted: bool) -> float:
        if self._ordered is DiskOrder.READ:
            self._limit_memory()
            if not (thaw_wanted or self._all_fits()):
                self._disk.stop()
        elif self._requests and all(request.cancelled() for request in self._requests):
            self._disk.stop()
        self._disk.require_progress()
        return _POLL

    def _write_when_due(self, now: float) -> float:
        kernel, image, after = self._kernel, self._image, self._settings.disk_after
        if kernel.journal.belongs_on_disk:
            after = min(after, _RETURN_AFTER) if image.read_back else 0.0
        # What is in memory stays there rather than go to a file that has just failed.
        if image.written or image.read_failure or after == math.inf:
            return math.inf
        due_at = image.retry_at
        if after:
            if (last_active := kernel.page.last_active()) is None:
                return min(after, 5.0)
            due_at = max(due_at, max(image.touched_at, last_active) + after)
        if due_at > now:
            return due_at - now
        try:
            self._write()
        except CheckpointError as error:
            self._complain(str(error))
        return _POLL

    def _write(self) -> None:
        shim = self._kernel.page.shim
        try:
            self._disk.reserve(shim.resident_bytes + shim.disk_bytes, self._settings.disk_dir)
        except CheckpointError as error:
            raise CheckpointError(f"It stays frozen in RAM: {error}") from None
        self._image.read_back = False
        self._begin(DiskOrder.WRITE)

    def _read(self) -> None:
        self._image.written = False
        self._kernel.page.shim.written_bytes = 0
        self._limit_memory()
        self._begin(DiskOrder.READ)

    def _begin(self, order: DiskOrder) -> None:
        self._disk.stop()  # first, as it may fail
        self._ordered, self._image.verified_at = order, -math.inf
        shim = self._kernel.page.shim
        self._kernel.journal.to_read = shim.disk_bytes
        self._kernel.save()
        self._disk.begin(order)

    def _identity(self) -> tuple[float | None, int]:
        return self._kernel.journal.frozen_at, self._kernel.page.shim.restores

    def _catch_up(self, settings: Settings) -> str | None:
        """Takes note of a new image, or of an order that has ended; returns why a read failed."""
        self._settings = settings
        if self._identity() != self._image.identity:
            self._image = _Image(self._identity(), self._kernel.page.python.visits)
        if self._ordered is None or self._disk.doing is not None:
            return None
        order, self._ordered = self._ordered, None
        stopped = bool(self._kernel.page.shim.disk_stop)
        if order is DiskOrder.WRITE:
            self._after_write(self._disk.write_failure(), stopped)
        elif order is DiskOrder.READ:
            self._after_read(self._disk.read_failure(), stopped)
        self._kernel.save()
        return self.failure if order is DiskOrder.READ else None

    def _after_read(self, failure: str | None, stopped: bool) -> None:
        image, damaged = self._image, self._kernel.page.shim.disk_error == disk.DAMAGED
        image.read_failure = failure
        image.times_damaged = image.times_damaged + 1 if damaged else 0
        if not (failure or stopped):
            image.verified_at = image.touched_at = time.monotonic()
            image.read_back = True

    def _after_write(self, failure: str | None, stopped: bool) -> None:
        kernel, image, shim = self._kernel, self._image, self._kernel.page.shim
        image.written = not (failure or stopped)
        if self._requests:  # the cell that asked for this is not its owner coming back
            image.visits_seen = kernel.page.python.visits
        where = f"{format_size(shim.disk_bytes)} of the image is on disk, in {self._disk.directory}"
        if stopped:
            kernel.journal.belongs_on_disk = False
            image.touched_at = time.monotonic()
        elif failure:
            self._complain(failure)
        elif not self._requests:
            kernel.journal.record("disk", f"{where}.")
        written = f"{where}; {format_size(shim.written_bytes)} had to be written."
        self._answer_requests(failure or written)

    def _answer_requests(self, remark: str) -> None:
        while self._requests:
            self._requests.popitem()[1]([remark])

    def _complain(self, problem: str) -> None:
        if not (self._image.retry_at or self._requests):
            self._kernel.tell("refused", f"Not moved to disk. {problem}")
        self._kernel.journal.count(failures=1)
        self._image.retry_at = time.monotonic() + _RETRY_AFTER

    def _allowance(self) -> int:
        journal, settings = self._kernel.journal, self._settings
        gpu = sum(journal.needs.values()) if journal.simulated else 0  # that is host memory too
        return self._kernel.storage.ram_allowance(settings, settings.host_reserve, spoken_for=gpu)

    def _all_fits(self) -> bool:
        shim = self._kernel.page.shim
        return int(shim.resident_bytes + shim.disk_bytes) + _READING_SLACK <= self._allowance()

    def _limit_memory(self, streaming: bool = False) -> None:
        """What does not fit is read twice: to verify it, and again as the driver takes it."""
        shim = self._kernel.page.shim
        if shim.disk_bytes:
            quarters = 4 if self._all_fits() else 3 if streaming else 2
            shim.resident_limit = max(self._allowance() * quarters // 4, storage.SMALLEST_WINDOW)
