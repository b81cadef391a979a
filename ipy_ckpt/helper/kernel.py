"""The kernel as its helper sees it: one freeze or one thaw, checks and bookkeeping included."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from typing import Any

from ipy_ckpt import host, native, procfs
from ipy_ckpt.control import ControlPage, Phase
from ipy_ckpt.driver import nvml
from ipy_ckpt.errors import CheckpointError, FreezeRefused
from ipy_ckpt.helper import checks, footprint, observing, placement, room, tuning
from ipy_ckpt.helper.disk import Stalled
from ipy_ckpt.helper.placement import Place
from ipy_ckpt.helper.pocket import Pocket
from ipy_ckpt.helper.stepper import Stepper
from ipy_ckpt.helper.storage import Storage
from ipy_ckpt.journal import Footprint, Journal
from ipy_ckpt.results import Result, state_of
from ipy_ckpt.settings import Settings
from ipy_ckpt.units import format_duration

_LOST = (
    "The driver failed to restore this kernel's GPU state, which is lost; the usual cause is "
    "another program taking the GPU's memory during the thaw. Everything in host memory is whole: "
    "save what you need, then restart the kernel."
)
_LOST_ON_DISK = (
    "The file that held this kernel's GPU state was damaged, so that state is lost; nothing has "
    "run on it. Everything in host memory is whole: save what you need, then restart the kernel, "
    "and have the disk checked."
)
_TIDY_PATIENCE = 5.0
_UNACCELERATED = (
    "It ran unaccelerated: this driver stages its image in a way that ipy-ckpt does not know. "
    "Nothing else changes; please report the driver's version."
)


class Kernel:
    def __init__(self, pid: int, page: ControlPage, lock: int, pocket: Pocket) -> None:
        self.pid = pid
        self.page = page
        self.journal = Journal.read(page)
        self.journal.simulated = native.simulating()
        self.stepper = Stepper(pid, page, lock, self._on_rest)
        self._pocket = pocket
        if self.stepper.at_rest:
            pocket.empty()
        self.storage = Storage(pid, page)
        self.holds: dict[str, int] = {}
        """By GPU when last measured; where NVML hides our share, all that is in use."""
        self.on_save: Callable[[], None] = lambda: None

    @property
    def loss(self) -> str:
        """What to say once the phase is FAILED."""
        return _LOST_ON_DISK if self.page.shim.image_lost else _LOST

    def give_up_on_image(self, settings: Settings) -> None:
        self.page.shim.image_lost = True
        self.stepper.recover(settings.driver_client, after_crash=False)

    def save(self) -> None:
        self.journal.write(self.page)
        self.on_save()

    def log(self, text: str) -> None:
        """To the Jupyter server's log or the terminal; never to the notebook."""
        with suppress(OSError):
            print(f"ipy-ckpt, pid {self.pid}: {native.labelled(text)}", file=sys.stderr, flush=True)

    def tell(self, kind: str, text: str) -> None:
        """Logs, and leaves word for the kernel's owner."""
        self.log(text)
        self.journal.record(kind, text)
        self.save()

    def ask_to_tidy(self) -> list[str]:
        """Has the kernel's Python side empty its caches, and returns the hazards that it sees."""
        fields = self.page.python
        fields.tidy_asked += 1
        self.page.announce_news()
        deadline = time.monotonic() + _TIDY_PATIENCE
        while fields.attended and time.monotonic() < deadline:
            if (answered := fields.tidy_answered) == fields.tidy_asked:
                return [str(name) for name in fields.tidy_hazards.decode().split()]
            self.page.wait_for_change("tidy_answered", answered, 0.1)
        return []

    def measure(self) -> list[Footprint]:
        footprints = footprint.measure(footprint.devices_open_in(self.pid))
        held = footprint.held(self.pid, footprints)
        self.journal.gpu_bytes = sum(held.values()) if held else None
        self.holds = footprint.at_most(self.pid, footprints)
        return footprints

    def drain(
        self, settings: Settings, hazards: Iterable[str], cancelled: Callable[[], bool]
    ) -> None:
        """Returns once the GPU has been seen with none of this kernel's work on it."""
        self._require_freezable(hazards)
        with self.stepper.working(settings.driver_client, Phase.LOCKING):
            self.stepper.lock(settings.drain_timeout, cancelled)

    def freeze(
        self,
        settings: Settings,
        hazards: Iterable[str],
        cancelled: Callable[[], bool],
        *,
        parking: bool = False,
        to: str | None = None,
    ) -> list[str]:
        """Returns remarks for the user. `parking` says that nobody asked for this."""
        self._require_freezable(hazards)
        reserve = settings.host_reserve if parking else 0
        with ExitStack() as turn:
            with _as_refusal():
                turn.enter_context(self.storage.turn_at_host_memory(settings, cancelled))
            self._require_space(settings, reserve, to, turn)
            if self.page.shim.to_disk:
                to = "disk"  # the space is reserved, and the turn is given up
            threads = tuning.for_freeze(host.usable_cores(self.pid), settings)
            with (
                self.storage.unreserving_on_failure(),
                self.stepper.working(settings.driver_client, Phase.LOCKING),
            ):
                self.page.shim.parked = parking
                self.stepper.lock(settings.drain_timeout, cancelled)
                # Until the lock, other threads could still allocate or begin a capture.
                checks.require_no_hazard(self.page)
                before = self.journal.before = self._require_space(settings, reserve, to, turn)
                self.page.shim.staged_bytes = self.page.shim.written_bytes = 0
                self._configure(threads)
                self.journal.belongs_on_disk = bool(self.page.shim.to_disk)
                self.journal.resident_before = procfs.status_bytes(self.pid, "RssAnon")
                self.journal.census = observing.census(self.pid, before)
                self.save()
                with self.storage.disk.watched(self.log, streaming=bool(self.page.shim.to_disk)):
                    self.stepper.checkpoint()
        missed = threads.fault and not self.page.shim.staged_bytes
        return [*([_UNACCELERATED] if missed else []), *checks.children_on_gpu(self.pid, before)]

    def thaw(
        self, settings: Settings, reason: str, place: Place, gives_way: Callable[[], bool]
    ) -> None:
        """Raises NotYet, having changed nothing, unless the thaw is safe to send now."""
        started = time.monotonic()
        devices = room.devices_for(place.needs)
        with room.turn_to_thaw(devices, gives_way) as locks:
            self._configure(tuning.for_thaw(host.usable_cores(self.pid), settings))
            with (
                self._explaining_loss(),
                self.stepper.working(settings.driver_client, Phase.RESTORING),
            ):
                self._pocket.put(locks)
                self.stepper.calls_drained(patience=1.0)  # only harmless queries can be in flight
                self.journal.woken_by = reason
                self.save()
                place.require_room()  # last of all, to keep the race with others short
                with self.storage.disk.watched(self.log, streaming=bool(self.page.shim.disk_bytes)):
                    self.stepper.restore(devices, place.device_map())
        journal, seconds = self.journal, time.monotonic() - started
        journal.moved = place.after(journal.moved)
        journal.count(thaws=1, thaw_seconds=seconds)
        journal.record("thawed", f"Thawed in {format_duration(seconds)}, for {reason}.")
        self.save()

    def places(self, settings: Settings, index: int | None = None) -> list[Place]:
        if self.journal.frozen_at is None:
            self._note_frozen_by_another()
        return placement.places(self.journal, settings, index)

    def result(self, changed: bool, notes: Iterable[str] = ()) -> dict[str, Any]:
        result = Result(
            state=state_of(self.page, self.journal),
            changed=changed,
            gpu_bytes=self.journal.gpu_bytes if changed else None,
            accelerated=changed and bool(self.page.shim.staged_bytes),
            simulated=self.journal.simulated,
            notes=tuple(notes),
        )
        return asdict(result)

    def _require_freezable(self, hazards: Iterable[str]) -> None:
        with _as_refusal():
            devices = footprint.devices_open_in(self.pid)
            checks.require_supported(self.pid, devices)
            seen = checks.hazards_in_proc(self.pid, bool(self.page.shim.gated))
            checks.require_no_hazard(self.page, [*hazards, *seen])
            room.require_nodes(devices)

    def _require_space(
        self, settings: Settings, reserve: int, to: str | None, turn: ExitStack
    ) -> list[Footprint]:
        """Sets `to_disk` in the control page. A freeze that streams gives up its `turn`."""
        with _as_refusal():
            self.storage.disk.stop()  # even a freeze into RAM would wait for it, in mid-checkpoint
            footprints = self.measure()
            image, exact = sum(self.holds.values()), self.journal.gpu_bytes is not None
            checks.require_way_back(self.holds, settings)
            shortage = self.storage.ram_shortage(image, exact, settings, reserve)
            if shortage and (to == "ram" or not (to or settings.disk_fallback)):
                raise checks.refuse(shortage)
            self.page.shim.to_disk = bool(shortage or to == "disk")
            if self.page.shim.to_disk:
                turn.close()
                self.storage.prepare_disk(image, shortage, settings)
        return footprints

    def _configure(self, threads: tuning.Threads) -> None:
        shim = self.page.shim
        shim.fault_threads, shim.copy_threads = threads
        shim.copied_bytes = 0

    def _on_rest(self, phase: Phase) -> None:
        self._pocket.empty()
        journal = self.journal
        if phase is Phase.FROZEN and journal.before:
            self._note_frozen()
        elif phase is not Phase.FROZEN:
            if journal.frozen_at is not None:
                self.page.shim.restores += 1  # another tool may have made it
            journal.needs, journal.image_bytes, journal.frozen_at = {}, 0, None
            journal.waiting, journal.obstacle = False, self.loss if phase is Phase.FAILED else None
            journal.belongs_on_disk = journal.loading = self.page.shim.parked = False
        journal.before = []
        journal.write(self.page)

    def _note_frozen(self) -> None:
        journal = self.journal
        grown = procfs.status_bytes(self.pid, "RssAnon") - journal.resident_before
        journal.image_bytes = self.page.shim.staged_bytes or max(0, grown)
        after = []
        with suppress(CheckpointError):
            after = footprint.measure(room.devices_for({gpu["uuid"]: 0 for gpu in journal.before}))
        journal.needs = footprint.needs(self.pid, journal.before, after, journal.image_bytes)
        journal.gpu_bytes = sum(journal.needs.values())
        journal.frozen_at = time.time()
        journal.visible = [gpu["uuid"] for gpu in journal.before]
        journal.count(freezes=1)

    def _note_frozen_by_another(self) -> None:
        journal = self.journal
        journal.image_bytes = procfs.status_bytes(self.pid, "RssAnon")  # the image is part of it
        journal.needs = footprint.needs_unmeasured(nvml.devices(), journal.image_bytes)
        journal.gpu_bytes, journal.frozen_at = None, time.time()
        self.page.shim.staged_bytes = 0  # that figure was of an earlier image

    @contextmanager
    def _explaining_loss(self) -> Iterator[None]:
        try:
            yield
        except CheckpointError:
            if self.page.phase is Phase.FAILED:
                raise CheckpointError(self.loss) from None
            if self.page.phase is not Phase.RUNNING:  # else another tool got there first
                raise


@contextmanager
def _as_refusal() -> Iterator[None]:
    try:
        yield
    except (room.NotYet, nvml.NvmlError, Stalled) as error:
        raise FreezeRefused(f"Not frozen: {error}") from None
