"""The page that a kernel shares with its helper; shim/control.h describes the shim's part."""

import ctypes
import json
import mmap
import os
import weakref
from contextlib import suppress
from ctypes import c_char, c_double, c_uint8, c_uint32, c_uint64
from enum import IntEnum
from typing import Any

from ipy_ckpt import procfs
from ipy_ckpt.errors import CheckpointError
from ipy_ckpt.shim import library as shim_library

LAYOUT = 1
LINK_TARGET = "/memfd:ipy-ckpt-control (deleted)"  # of its descriptor in /proc/PID/fd
_JOURNAL_SIZE = 56 << 10
_PYTHON_OFFSET = 4096


class Gate(IntEnum):
    OPEN = 0
    CLOSED = 1
    FROZEN = 2
    BROKEN = 3


class Phase(IntEnum):
    RUNNING = 0
    LOCKING = 1
    CHECKPOINTING = 2
    FROZEN = 3
    RESTORING = 4
    UNLOCKING = 5
    FAILED = 6


class Hazard(IntEnum):
    CAPTURE = 0
    MANAGED = 1
    IPC = 2
    IMPORTED = 3
    NCCL = 4


class DiskOrder(IntEnum):
    RESERVE = 0
    WRITE = 1
    READ = 2
    TRIM = 3


class SpanKind(IntEnum):
    FAULTING = 0
    COPYING_OUT = 1
    COPYING_IN = 2
    UNMAPPING = 3


class Span(ctypes.Structure):
    _fields_ = (("began_ns", c_uint64), ("ended_ns", c_uint64), ("busy_ns", c_uint64))


class ShimFields(ctypes.Structure):
    _fields_ = (
        ("layout", c_uint32),
        ("gated", c_uint32),
        ("phase", c_uint32),
        ("gate", c_uint32),
        ("calls_in_flight", c_uint64),
        ("has_context", c_uint32),
        ("held_waking", c_uint32),
        ("held_quietly", c_uint32),
        ("waking_thread", c_uint32),
        ("waking_call", c_char * 64),
        ("hazards", c_uint32 * len(Hazard)),
        ("last_use_ns", c_uint64),
        ("ring_on_use", c_uint32),
        ("parked", c_uint32),
        ("room_size", c_uint64),
        ("room_gpu", c_uint8 * 16),
        ("room_asked", c_uint32),
        ("room_answered", c_uint32),
        ("room_found", c_uint32),
        ("fault_threads", c_uint32),
        ("copy_threads", c_uint32),
        ("huge_pages", c_uint32),
        ("keep_buffer", c_uint32),
        ("restores", c_uint32),
        ("staged_bytes", c_uint64),
        ("copied_bytes", c_uint64),
        ("releasing_bytes", c_uint64),
        ("spare_bytes", c_uint64),
        ("image_start", c_uint64),
        ("image_size", c_uint64),
        ("resident_bytes", c_uint64),
        ("disk_bytes", c_uint64),
        ("written_bytes", c_uint64),
        ("verified_bytes", c_uint64),
        ("has_slots", c_uint32),
        ("image_lost", c_uint32),
        ("to_disk", c_uint32),
        ("stream_window", c_uint64),
        ("resident_limit", c_uint64),
        ("takes_orders", c_uint32),
        ("disk_order", c_uint32),
        ("disk_ordered", c_uint32),
        ("disk_done", c_uint32),
        ("disk_stop", c_uint32),
        ("disk_error", c_uint32),
        ("disk_size", c_uint64),
        ("has_file", c_uint32),
        ("disk_directory", c_char * 2048),
        ("tracing", c_uint32),
        ("spans", Span * len(SpanKind)),
        ("disk_calls_begun", c_uint32),
        ("disk_calls_ended", c_uint32),
    )


class PythonFields(ctypes.Structure):
    _fields_ = (
        ("helper_pid", c_uint32),
        ("helper_address", c_char * 64),
        # Written by the kernel's Python side.
        ("busy_requests", c_uint32),
        ("last_request", c_double),  # time.monotonic()
        ("visits", c_uint32),  # cells and completions: the GPU may be wanted soon
        ("attended", c_uint32),  # whether a thread there answers `tidy_asked`
        ("tidy_answered", c_uint32),
        ("tidy_hazards", c_char * 128),
        # Written by the helper. `news` is a futex that moves with either of the others.
        ("news", c_uint32),
        ("tidy_asked", c_uint32),
        # Written in turn, so that a helper killed while writing leaves the last copy whole.
        ("journal_version", c_uint64),
        ("journals", (c_char * _JOURNAL_SIZE) * 2),
    )


def _map(descriptor: int) -> "ctypes.Array[c_char]":
    """mmap.mmap keeps a descriptor, by which a forked child would pass for its parent."""
    libc, size = ctypes.CDLL(None, use_errno=True), os.fstat(descriptor).st_size
    libc.mmap.restype = ctypes.c_ssize_t
    access, length = mmap.PROT_READ | mmap.PROT_WRITE, ctypes.c_size_t(size)
    address = libc.mmap(None, length, access, mmap.MAP_SHARED, descriptor, ctypes.c_long(0))
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    memory = (c_char * size).from_address(address)
    weakref.finalize(memory, libc.munmap, ctypes.c_void_p(address), length).atexit = False
    return memory


class ControlPage:
    def __init__(self, descriptor: int) -> None:
        self._memory = _map(descriptor)
        self.shim = ShimFields.from_buffer(self._memory)
        if self.shim.layout != LAYOUT:
            raise CheckpointError(
                "That process was started with another version of ipy-ckpt. Use the version "
                "in its environment, or restart it."
            )
        self.python = PythonFields.from_buffer(self._memory, _PYTHON_OFFSET)
        self.inode = os.fstat(descriptor).st_ino

    @classmethod
    def of_process(cls, pid: int) -> "ControlPage | None":
        """Raises PermissionError for another user's process."""
        for number, target in procfs.descriptors(pid).items():
            if target == LINK_TARGET:
                path = f"/proc/{pid}/fd/{number}"
                # It may have been closed since: a forked child does that at once.
                with suppress(FileNotFoundError), open(path, "r+b", buffering=0) as file:
                    return cls(file.fileno())
        return None

    @property
    def phase(self) -> Phase:
        return Phase(self.shim.phase)

    def publish(self, field: str, value: int) -> None:
        """Stores a futex, ordered with everything else, and wakes whoever waits on it."""
        shim_library().ipy_ckpt_publish(self._address_of(field), c_uint32(value))

    def wait_for_change(self, field: str, seen: int, timeout: float) -> None:
        """May return early. It lets go of the GIL."""
        milliseconds = c_uint32(round(timeout * 1000))
        shim_library().ipy_ckpt_wait(self._address_of(field), c_uint32(seen), milliseconds)

    def announce_news(self) -> None:
        self.publish("news", self.python.news + 1)

    def _address_of(self, field: str) -> ctypes.c_void_p:
        part = self.shim if hasattr(self.shim, field) else self.python
        return ctypes.c_void_p(ctypes.addressof(part) + getattr(type(part), field).offset)

    def last_active(self) -> float | None:
        """When a request or a GPU call last ran, by time.monotonic(); None while one does."""
        shim, python = self.shim, self.python
        if python.busy_requests or shim.held_waking or shim.room_asked != shim.room_answered:
            return None
        return float(max(shim.last_use_ns / 1e9, python.last_request))

    def read_journal(self) -> dict[str, Any]:
        while True:
            version = self.python.journal_version
            text = self.python.journals[version % 2].value
            if version == self.python.journal_version:
                return dict(json.loads(text or "{}"))

    def write_journal(self, journal: dict[str, Any]) -> None:
        version = self.python.journal_version + 1
        self.python.journals[version % 2].value = json.dumps(journal).encode()
        self.python.journal_version = version
        self.announce_news()
