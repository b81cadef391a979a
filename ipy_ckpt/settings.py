"""Every setting, once. IPY_CKPT_<NAME> wins over the user's file, which wins over the site's."""

import codecs
import difflib
import math
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

import platformdirs

from ipy_ckpt.units import GIB, parse_duration, parse_idle_time, parse_size, printable

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

PREFIX = "IPY_CKPT_"
# The simulator is never chosen silently, so a file cannot hold these.
ENVIRONMENT_ONLY = ("simulate", "sim_dir", "sim_mib")

_BARE_VALUE = re.compile(r"""^([ \t]*[\w-]+[ \t]*=[ \t]*)([^\s"'#\[{][^"'#\r\n]*)""", re.MULTILINE)

T = TypeVar("T")


def _switch(text: str) -> bool:
    if text.lower() in ("1", "true", "yes", "on"):
        return True
    if text.lower() in ("0", "false", "no", "off"):
        return False
    raise ValueError(f"{text!r} is neither on nor off.")


def _thread_count(text: str) -> int:
    if not (text.isdecimal() and int(text) <= 32):
        raise ValueError(f"{text!r} is not a number of threads from 0 to 32.")
    return int(text)


def _one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(f"{text!r} is not one of {', '.join(choices)}.")
        return text.lower()

    return parse


def _or_auto(parse: Callable[[str], T]) -> Callable[[str], T | None]:
    return lambda text: None if text.lower() == "auto" else parse(text)


def _grace(text: str) -> float:
    """Unlike an idle time, 0 means at once."""
    with suppress(ValueError):
        return parse_duration(text)
    return parse_idle_time(text)


def _path(text: str) -> str:
    path = os.path.expandvars(os.path.expanduser(text))
    if not os.path.isabs(path) or "\0" in path:
        raise ValueError(f"{text!r} is not an absolute path.")
    return path


def _setting(default: T, parse: Callable[[str], T]) -> T:
    return field(default=default, metadata={"parse": parse})


@dataclass(frozen=True)
class Settings:
    """docs/settings.md says what each one does."""

    driver_client: str = _setting("auto", _one_of("auto", "pipe", "api"))
    drain_timeout: float = _setting(10.0, parse_duration)
    thaw_margin: int | None = _setting(None, _or_auto(parse_size))
    turn_timeout: float = _setting(60.0, parse_duration)
    fault_threads: int | None = _setting(None, _or_auto(_thread_count))
    copy_threads: int | None = _setting(None, _or_auto(_thread_count))
    huge_pages: bool = _setting(True, _switch)
    keep_buffer: bool = _setting(False, _switch)

    idle_after: float = _setting(math.inf, parse_idle_time)
    max_idle_after: float = _setting(math.inf, parse_idle_time)
    report_only: bool = _setting(False, _switch)
    yield_after: float = _setting(5.0, _grace)
    min_free: int = _setting(0, parse_size)
    allocation_timeout: float = _setting(30.0, parse_duration)
    host_reserve: int = _setting(GIB, parse_size)
    any_gpu: bool = _setting(False, _switch)
    shared_dir: str = _setting("/dev/shm", _path)

    disk_dir: str = _setting("/var/tmp", _path)
    disk_after: float = _setting(math.inf, parse_idle_time)
    disk_fallback: bool = _setting(True, _switch)
    disk_timeout: float = _setting(30.0, parse_idle_time)
    max_image_ram: int = _setting(0, parse_size)
    read_ahead: bool = _setting(True, _switch)

    problems: tuple[str, ...] = ()
    """What was ignored, and why. A bad setting never stops a kernel."""


PARSERS: dict[str, Callable[[str], Any]] = {
    setting.name: setting.metadata["parse"] for setting in fields(Settings) if setting.metadata
}


def site_file() -> str:
    return os.path.join(platformdirs.site_config_dir("ipy-ckpt"), "config.toml")


def user_file() -> str:
    return os.path.join(platformdirs.user_config_dir("ipy-ckpt"), "config.toml")


def load(environ: Mapping[str, str] = os.environ) -> Settings:
    values: dict[str, Any] = {}
    problems: list[str] = []
    entries = [
        *_in_file(site_file(), problems),
        *_in_file(user_file(), problems),
        *_in_environment(environ),
        # A cap stands even if %env has since removed it.
        *(entry for entry in _in_environment(os.environ) if entry[1] == "max_idle_after"),
    ]
    for origin, key, value in entries:
        try:
            parsed = _parse(key, value)
            # Unlike any other setting, a cap can only be lowered by those further down.
            lowest = min(parsed, values.get(key, parsed)) if key == "max_idle_after" else parsed
            values[key] = lowest
        except ValueError as error:
            problems.append(printable(f"Ignored {origin}: {error}", 400))
    return Settings(**values, problems=tuple(dict.fromkeys(problems)))


def _parse(key: str, value: object) -> Any:
    if key in ENVIRONMENT_ONLY:
        raise ValueError(f"only the variable {PREFIX}{key.upper()} can set this.")
    if key not in PARSERS:
        similar = difflib.get_close_matches(key, [*PARSERS, *ENVIRONMENT_ONLY], n=1)
        advice = f"Did you mean {similar[0]}?" if similar else f"There are: {', '.join(PARSERS)}."
        raise ValueError(f"there is no such setting. {advice}")
    # Docker's and systemd's environment files can leave the quotes on.
    return PARSERS[key](str(value).strip().strip("'\""))


def _in_environment(environ: Mapping[str, str]) -> Iterator[tuple[str, str, object]]:
    for name, value in environ.items():
        key = name.removeprefix(PREFIX).lower()
        if name.startswith(PREFIX) and key not in ENVIRONMENT_ONLY and value.strip():
            yield name, key, value


def _in_file(path: str, problems: list[str]) -> Iterator[tuple[str, str, object]]:
    try:
        with open(path, "rb") as file:
            data = file.read()
        utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        # A comment in Latin-1 is no reason to drop the whole file.
        table = _parse_toml(data.decode("utf-16" if utf16 else "utf-8-sig", errors="replace"))
    except FileNotFoundError:
        return
    except (OSError, ValueError, RecursionError) as error:
        problems.append(printable(f"Ignored {path}: {error}. Correct the file.", 400))
        return
    for key, value in table.items():
        yield f"{key} in {path}", key.lower().replace("-", "_"), value


def _parse_toml(text: str) -> dict[str, Any]:
    """People write `idle_after = 10min` without the quotes that TOML wants, so we add them."""

    def quoted(line: re.Match[str]) -> str:
        return f"{line[1]}'{line[2]}'"

    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError:
        text = text.replace("\N{NO-BREAK SPACE}", " ")  # pasted from a web page
        return tomllib.loads(_BARE_VALUE.sub(quoted, text))
