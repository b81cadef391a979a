"""Gives the shim its orders about the image's file, and explains its answers."""

import errno
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from ipy_ckpt.control import ControlPage, DiskOrder
from ipy_ckpt.errors import CheckpointError
from ipy_ckpt.units import format_duration, format_size, printable

DAMAGED = errno.EBADMSG  # these three as in shim/store.h
_IN_MEMORY = errno.EMEDIUMTYPE
_NO_CHECKSUM = errno.ELIBACC
_LONGEST_GAP = 1.0  # between two looks; a longer one means that we were stopped ourselves
_ELSEWHERE = "set disk_dir to a directory on another disk"


class Stalled(CheckpointError):
    """The order in hand is getting nowhere. It still stands, and may yet end."""


class Disk:
    """The order in hand is in the control page, so a new helper finds it there."""

    def __init__(self, page: ControlPage) -> None:
        self.patience = math.inf
        self._page = page
        self._progress = 0, 0, 0
        self._looked_at = self._silent_for = 0.0

    @property
    def doing(self) -> DiskOrder | None:
        shim = self._page.shim
        return None if shim.disk_ordered == shim.disk_done else DiskOrder(shim.disk_order)

    @property
    def directory(self) -> str:
        return printable(os.fsdecode(self._page.shim.disk_directory), 200)

    def begin(self, order: DiskOrder) -> None:
        self.stop()
        shim = self._page.shim
        shim.disk_order, shim.disk_stop = order, False
        self._page.publish("disk_ordered", shim.disk_ordered + 1)

    def stop(self) -> None:
        """Returns once the chunks that were moving have arrived."""
        if self.doing is not None:
            self._page.shim.disk_stop = True
            self._wait()

    @property
    def stall(self) -> str:
        return (
            f"{self._silence}. Nothing is lost. Check that disk and try again; if it is only slow, "
            "raise disk_timeout."
        )

    def require_progress(self) -> None:
        if self._is_silent(awaited=self.doing is not None):
            raise Stalled(self.stall)

    @contextmanager
    def watched(self, say: Callable[[str], None], *, streaming: bool) -> Iterator[None]:
        """For a step of the driver. That cannot be given up, so we only tell of a stall."""
        shim, over = self._page.shim, threading.Event()

        def watch() -> None:
            while not over.wait(0.25):
                if self._is_silent(awaited=shim.disk_calls_begun != shim.disk_calls_ended):
                    say(f"{self._silence}. Nothing is lost: the driver goes on when it does.")
                    return

        if streaming:
            with suppress(RuntimeError):  # no thread is to be had
                threading.Thread(target=watch, daemon=True).start()
        try:
            yield
        finally:
            over.set()

    def reserve(self, size: int, directory: str) -> None:
        """A file that already exists stays where it is."""
        shim, path = self._page.shim, os.fsencode(directory)
        if not shim.takes_orders:
            raise CheckpointError("the kernel could not start a thread. Raise `ulimit -u`.")
        self.stop()
        if not shim.has_file:
            shim.disk_directory = path[:2047]
        shim.disk_size = size
        self.begin(DiskOrder.RESERVE)
        try:
            self._wait()
        except Stalled:
            shim.disk_stop = True  # so that the space is given back, should it come after all
            raise
        if shim.disk_error:
            raise CheckpointError(self._why_not_reserved(shim.disk_error, size))

    def write_failure(self) -> str | None:
        if not (error := self._page.shim.disk_error):
            return None
        return (
            f"Writing the image in {self.directory} failed ({os.strerror(error)}), so "
            f"{format_size(self._page.shim.resident_bytes)} of it stays in RAM. Nothing is lost. "
            "Check that disk, then freeze with --to disk again."
        )

    def read_failure(self) -> str | None:
        if not (error := self._page.shim.disk_error):
            return None
        cause = (
            "is damaged: a checksum does not match"
            if error == DAMAGED
            else (f"cannot be read ({os.strerror(error)})")
        )
        return (
            f"The image's file in {self.directory} {cause}. It was not restored, and the kernel is "
            "still frozen. Check that disk and thaw again; if that fails too, save what is in host "
            "memory without using the GPU, and restart the kernel."
        )

    @property
    def _silence(self) -> str:
        return f"{self.directory} has not answered for {format_duration(self.patience)}"

    def _is_silent(self, awaited: bool) -> bool:
        shim, now = self._page.shim, time.monotonic()
        progress = shim.disk_ordered, shim.disk_calls_ended, shim.disk_bytes
        gap = min(now - self._looked_at, _LONGEST_GAP)
        self._silent_for = self._silent_for + gap if awaited and progress == self._progress else 0
        self._progress, self._looked_at = progress, now
        return self._silent_for > self.patience

    def _wait(self) -> None:
        while self.doing is not None:
            self.require_progress()
            self._page.wait_for_change("disk_done", self._page.shim.disk_ordered - 1, 0.1)

    def _why_not_reserved(self, error: int, size: int) -> str:
        if error == _NO_CHECKSUM:
            return "there is no library to checksum the file with. Install libxxhash or OpenSSL."
        if error == _IN_MEMORY:
            return (
                f"{self.directory} is a tmpfs, which lives in RAM, so parking there frees nothing. "
                "Set disk_dir to a directory on a disk."
            )
        if error in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            return (
                f"{self.directory} has no room for the image's {format_size(size)} "
                f"({os.strerror(error)}). Free some space, or {_ELSEWHERE}."
            )
        return f"no space can be reserved in {self.directory} ({os.strerror(error)}); {_ELSEWHERE}."
