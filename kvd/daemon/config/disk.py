"""What an operator can set about the disk."""

import os
import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator

from kvd.system.units import format_size, parse_seconds, parse_size

_MIN_SIZE = 1 << 20


def _folders(paths: tuple[str, ...]) -> tuple[str, ...]:
    for path in paths:
        if re.search(r"[:;\s][/~]|^[\[\"']|\0", path):
            raise ValueError("give plain paths with commas between them, as in /a/kvd,/b/kvd")
        os.fsencode(path)  # the locale may lack its letters
    # A shell expands `~` only in the first of a list.
    folders = tuple(os.path.abspath(os.path.expanduser(path)) for path in paths)
    if len(set(folders)) < len(folders):
        raise ValueError("it names a folder twice; give one on each drive")
    return folders


def _bytes(value: Any) -> int:
    try:
        size = parse_size(str(value), 0)
    except ValueError:
        raise ValueError("give a size such as 2TiB or 1.5 TB") from None
    if size < _MIN_SIZE:  # a percentage too: it is of nothing
        raise ValueError(f"give at least {format_size(_MIN_SIZE)}, with its unit, as in 2TiB")
    return size


def _size(value: Any) -> int | None:
    return None if value is None else _bytes(value)


def _write_limit(value: Any) -> int | str | None:
    if value is None:
        return None
    text = str(value).lower()
    return text if text == "off" else _bytes(re.sub(r"\s*/\s*(d|day)$", "", text))


def _age(value: Any) -> float | None:
    return None if value is None or str(value).lower() == "off" else parse_seconds(str(value))


class DiskSettings(BaseModel, frozen=True, extra="forbid", use_attribute_docstrings=True):
    disk_path: Annotated[tuple[str, ...], AfterValidator(_folders)] = ()
    """A folder for the disk's files, or a list with one on each drive."""
    disk_size: Annotated[int | None, BeforeValidator(_size)] = None
    """The most that the files take in each folder, index included."""
    disk_write_limit: Annotated[int | Literal["off"] | None, BeforeValidator(_write_limit)] = None
    """The bytes that each drive may be written a day, or `off`. By default `disk_size`."""
    disk_max_age: Annotated[float | None, BeforeValidator(_age)] = None
    """How long a block may stay on disk, as in `90m`, `12h` or `7d`."""
