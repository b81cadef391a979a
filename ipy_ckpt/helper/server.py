"""The helper's socket and its loop. It sleeps until it is asked, rung, or something is due."""

import ctypes
import math
import os
import select
import signal
import socket
import threading
import time
from contextlib import suppress
from typing import NoReturn

from ipy_ckpt import procfs
from ipy_ckpt.control import ControlPage
from ipy_ckpt.helper.board import Board
from ipy_ckpt.helper.client import peer_user
from ipy_ckpt.helper.keeper import Keeper
from ipy_ckpt.helper.kernel import Kernel
from ipy_ckpt.helper.pocket import Pocket
from ipy_ckpt.helper.request import Request

_LONGEST_SLEEP = 3600.0  # select() cannot take every time that a setting can
_DENIED = b'{"error": "CheckpointError", "message": "That kernel belongs to another user."}\n'


def serve(pid: int, lock: int, doorbell: int, pocket: tuple[int, int]) -> NoReturn:
    """`lock` is a descriptor of the control page that holds the helper's lock."""
    page = ControlPage(lock)
    board = Board()
    threading.Thread(target=_end_with, args=(pid, board), daemon=True).start()
    signal.signal(signal.SIGTERM, lambda *_: _end(board))
    keeper = Keeper(Kernel(pid, page, lock, Pocket(*pocket)), board)
    listener = _listen(page)
    keeper.give_way_to(lambda: bool(select.select([listener], [], [], 0)[0]))
    with suppress(AttributeError):  # only glibc has it
        ctypes.CDLL(None).malloc_trim(0)  # compiling pynvml, if it has no .pyc, leaves 12 MiB
    try:
        _loop(keeper, listener, doorbell)
    except OSError:
        if procfs.is_alive(pid):
            raise
        _end(board)


def _loop(keeper: Keeper, listener: socket.socket, doorbell: int) -> NoReturn:
    while True:
        pause = keeper.tick()
        timeout = None if pause == math.inf else min(pause, _LONGEST_SLEEP)
        ready = select.select([listener.fileno(), doorbell], [], [], timeout)[0]
        if doorbell in ready:
            os.read(doorbell, 8)
        if listener.fileno() in ready and (request := _accept(listener)):
            keeper.serve(request)


def _listen(page: ControlPage) -> socket.socket:
    # An abstract name leaves no file behind, and a random one cannot be taken beforehand.
    address = f"ipy-ckpt-{os.urandom(12).hex()}".encode()
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(b"\0" + address)
    listener.listen()
    page.python.helper_pid, page.python.helper_address = os.getpid(), address
    return listener


def _accept(listener: socket.socket) -> Request | None:
    connection, _ = listener.accept()
    with suppress(OSError, ValueError):
        if peer_user(connection) in (os.geteuid(), 0):
            return Request(connection)
        connection.send(_DENIED, socket.MSG_DONTWAIT)
    connection.close()
    return None


def _end_with(pid: int, board: Board) -> NoReturn:
    with suppress(OSError, AttributeError):  # Linux before 5.3 has no pidfd
        select.select([os.pidfd_open(pid)], [], [])
    while procfs.is_alive(pid):
        time.sleep(1)
    _end(board)


def _end(board: Board) -> NoReturn:
    board.leave()
    os._exit(0)
