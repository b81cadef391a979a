"""Serves requests, gives each of the helper's concerns its turn, and keeps our card current."""

import math
import os
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from ipy_ckpt import procfs, settings
from ipy_ckpt.control import Phase
from ipy_ckpt.driver import nvml
from ipy_ckpt.errors import CheckpointError, FreezeRefused
from ipy_ckpt.helper import observing, usage
from ipy_ckpt.helper.asking import Asking
from ipy_ckpt.helper.board import Board
from ipy_ckpt.helper.card import Card
from ipy_ckpt.helper.kernel import Kernel
from ipy_ckpt.helper.parking import Parking
from ipy_ckpt.helper.request import Request
from ipy_ckpt.helper.spilling import Spilling
from ipy_ckpt.helper.thawing import Thawing
from ipy_ckpt.results import State, state_of
from ipy_ckpt.units import format_duration, format_size, printable

_RETRY_AFTER_ERROR = 2.0
_BUSY_THREAD = "A background thread is waiting to use the GPU, so the kernel thaws again at once."
_NO_GATE = (
    "was started without ipy-ckpt's gate, so it would not be safe to touch once frozen. Start it "
    'as "Python 3 (ipy-ckpt)", or with `ipy-ckpt run`.'
)

Reply = dict[str, Any]


class Keeper:
    def __init__(self, kernel: Kernel, board: Board) -> None:
        self._kernel = kernel
        self._board = board
        self._spilling = Spilling(kernel)
        self._thawing = Thawing(kernel, board, self._spilling)
        self._asking = Asking(kernel, board)
        self._parking = Parking(kernel, board)
        self._notebook = os.environ.get("JPY_SESSION_NAME") or procfs.short_command(kernel.pid)
        self._environment: Mapping[str, str] = os.environ
        self._load_settings()
        for problem in self._settings.problems:
            kernel.tell("setting", problem)
        kernel.on_save = self._post_card
        self._verbs: dict[str, Callable[[Request], Reply | None]] = {
            "measure": self._measure,
            "drain": self._drain,
            "freeze": self._freeze,
            "room": self._obstacle,
            "thaw": self._thaw,
            "exiting": self._exiting,
            "auto": self._auto,
            "make_room": self._make_room,
            "census": observing.serve_census,
            "record": lambda request: observing.serve_recording(kernel.stepper, request),
            "usage": lambda _: usage.report(self._kernel, self._settings),
        }

    def give_way_to(self, someone_is_asking: Callable[[], bool]) -> None:
        self._parking.someone_is_asking = someone_is_asking

    def serve(self, request: Request) -> None:
        try:
            verb = self._verbs.get(str(request.fields.get("verb")))
            if verb is None:
                raise CheckpointError("The helper does not know that request. Restart the kernel.")
            self._environment = request.fields.get("environment", self._environment)
            self._load_settings()
            self._recover()
            if (reply := verb(request)) is not None:
                self._post_card()
                request.reply(reply)
        except CheckpointError as error:
            request.fail(error)

    def tick(self) -> float:
        """Does whatever is due, and returns the seconds until more may be."""
        try:
            self._recover()
            pause = self._thawing.tick(self._settings)
        except CheckpointError as error:
            self._thawing.give_up(error)
            pause = _RETRY_AFTER_ERROR
        pause = min(pause, self._spilling.tick(self._settings, self._thawing.want is not None))
        pause = min(pause, self._asking.tick(self._settings))
        pause = min(pause, self._parking.tick(self._settings, self._card()))
        self._post_card()
        return pause

    def _load_settings(self) -> None:
        chosen = self._settings = settings.load(self._environment)
        shim = self._kernel.page.shim
        shim.huge_pages, shim.keep_buffer = chosen.huge_pages, chosen.keep_buffer
        self._kernel.storage.disk.patience = chosen.disk_timeout

    def _recover(self) -> None:
        if not self._kernel.stepper.at_rest:
            self._kernel.stepper.recover(self._settings.driver_client)

    def _card(self) -> Card:
        kernel, journal = self._kernel, self._kernel.journal
        state, thaw = state_of(kernel.page, journal), self._thawing.want
        return Card(
            pid=kernel.pid,
            state=state,
            notebook=printable(self._notebook, 200),
            gated=bool(kernel.page.shim.gated),
            gpus={} if state is State.NO_CONTEXT else journal.needs or kernel.holds,
            host_bytes=journal.host_bytes(kernel.page),
            disk_bytes=kernel.page.shim.disk_bytes,
            wants=[*self._asking.wants, *([thaw] if thaw and state is State.WAITING else [])],
            counts=journal.counts,
        )

    def _post_card(self) -> None:
        card = self._parking.describe(self._card(), self._settings)
        self._board.post(self._settings.shared_dir, card)

    def _measure(self, request: Request) -> Reply:
        kernel, notes = self._kernel, list(self._settings.problems)
        kernel.journal.idle_after = self._parking.idle_after(self._settings)
        if kernel.page.phase is Phase.RUNNING:
            try:
                kernel.measure()
            except CheckpointError as error:
                kernel.journal.gpu_bytes = None
                notes.append(str(error))
            kernel.save()
        if self._board.problem and math.isfinite(kernel.journal.idle_after):
            notes.append(self._board.problem)
        return {"notes": notes}

    def _drain(self, request: Request) -> Reply:
        if self._phase_unless_lost() is Phase.RUNNING:
            hazards = request.fields["hazards"]
            self._kernel.drain(self._draining_as(request), hazards, request.cancelled)
        return {}

    def _freeze(self, request: Request) -> Reply | None:
        kernel, to = self._kernel, request.fields.get("to")
        if not kernel.page.shim.has_context:
            return kernel.result(changed=False)
        running = self._phase_unless_lost() is Phase.RUNNING
        notes = self._take_off_gpu(request) if running else []
        changed = running or bool(request.fields.get("again"))
        if not (to == "disk" or (changed and kernel.journal.belongs_on_disk)):
            return kernel.result(changed, notes)
        if to != "disk":
            notes.append("RAM is short, so the image went to disk.")

        def answer(more: list[str]) -> None:
            request.reply(kernel.result(changed, [*notes, *more]))

        try:
            self._spilling.send_to_disk(self._settings, request, answer)
        except CheckpointError as error:
            if not changed:
                raise
            answer([str(error)])
        return None

    def _take_off_gpu(self, request: Request) -> list[str]:
        kernel, chosen = self._kernel, self._draining_as(request)
        hazards = request.fields.get("hazards")
        if hazards is None:  # another process is asking
            if not kernel.page.shim.gated:
                raise FreezeRefused(f"Not frozen: that kernel {_NO_GATE}")
            self._require_idle(request.fields.get("idle"))
            kernel.drain(chosen, (), request.cancelled)
            hazards = kernel.ask_to_tidy()
        notes = kernel.freeze(chosen, hazards, request.cancelled, to=request.fields.get("to"))
        freed = f"freed {format_size(kernel.journal.gpu_bytes)} of GPU memory."
        if asker := request.fields.get("asker"):
            kernel.tell("parked", f"Frozen by {printable(str(asker))}: {freed}")
        else:
            kernel.journal.record("frozen", f"Frozen: {freed}")
            kernel.save()
        if kernel.page.shim.held_waking:
            notes.append(_BUSY_THREAD)
        return [*notes, *self._settings.problems]

    def _require_idle(self, seconds: float | None) -> None:
        last = self._kernel.page.last_active()
        if seconds is not None and (last is None or time.monotonic() - last < seconds):
            raise FreezeRefused(f"Not frozen: it has not been idle for {format_duration(seconds)}.")

    def _draining_as(self, request: Request) -> settings.Settings:
        timeout = request.fields.get("timeout")
        return self._settings if timeout is None else replace(self._settings, drain_timeout=timeout)

    def _obstacle(self, request: Request) -> Reply:
        frozen = self._phase_unless_lost() is Phase.FROZEN
        return {"obstacle": self._thawing.obstacle(self._settings) if frozen else None}

    def _thaw(self, request: Request) -> Reply | None:
        kernel, index = self._kernel, request.fields.get("device")
        if self._phase_unless_lost() is Phase.FROZEN:
            if index is not None:  # a bad one fails this request, and no other
                kernel.places(self._settings, index)
            self._thawing.requests.append(request)
            return None
        again = bool(request.fields.get("again"))
        moved = ["To move it to another GPU, freeze it first."] if index is not None else []
        return kernel.result(changed=again, notes=[] if again else moved)

    def _exiting(self, request: Request) -> Reply:
        self._thawing.expect_exit()
        return {}

    def _auto(self, request: Request) -> Reply:
        journal, chosen = self._kernel.journal, request.fields.get("idle_after")
        if chosen is not None:
            if math.isfinite(chosen) and not self._kernel.page.shim.gated:
                nvml.devices()  # no driver is the better explanation, if it is the true one
                raise CheckpointError(f"This kernel cannot park itself: it {_NO_GATE}")
            journal.chosen_idle_after, journal.backoff = chosen, 1
        journal.idle_after = self._parking.idle_after(self._settings)
        self._kernel.save()
        return {
            "idle_after": journal.idle_after,
            "capped": chosen is not None and journal.idle_after < chosen,
            "report_only": self._settings.report_only,
            **self._measure(request),
        }

    def _make_room(self, request: Request) -> None:
        self._asking.add(request)

    def _phase_unless_lost(self) -> Phase:
        if self._kernel.page.phase is Phase.FAILED:
            raise CheckpointError(self._kernel.loss)
        return self._kernel.page.phase
