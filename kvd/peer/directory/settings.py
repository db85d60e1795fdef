"""What an operator can set about the directory."""

import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from pydantic import BaseModel, Field

from kvd.errors import InvalidRequest

_TLS_FILES = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
NO_SENTINEL = (
    "kvd does not support Sentinel; give an address that always leads to the primary, "
    "or use a cluster"
)


class DirectorySettings(BaseModel, frozen=True, extra="forbid", use_attribute_docstrings=True):
    directory: str = Field(default="", repr=False)  # it may hold a password
    """The directory's `redis://` or `rediss://` URL."""
    directory_password_file: str = ""
    """A file with the directory's password."""
    directory_timeout: float = 1.0
    """Seconds that a pull waits for the directory."""
    directory_ttl: int = 3600
    """Seconds that a hint lasts. It is renewed halfway."""


def redacted(url: str) -> str:
    """The URL without its user, password and options."""
    scheme = re.match(r"[a-z]+://", url)
    rest = url[scheme.end() if scheme else 0 :].rpartition("@")[2]
    return (scheme[0] if scheme else "") + rest.partition("?")[0]


def endpoint_of(settings: DirectorySettings) -> dict[str, Any]:
    """Check the settings, and return the keywords of a redis-py client. It reads the password."""
    if not 2 <= settings.directory_ttl <= 86400:
        raise InvalidRequest(f"directory_ttl is {settings.directory_ttl}; give 2 to 86400 seconds")
    if not 0 < settings.directory_timeout <= 60:
        raise InvalidRequest(
            f"directory_timeout is {settings.directory_timeout}; give seconds above 0 and up to 60"
        )
    endpoint = _parse(settings.directory)
    if settings.directory_password_file:
        if endpoint["password"]:
            raise InvalidRequest(
                "the directory's URL has a password, and so has directory_password_file; "
                "take it out of the URL"
            )
        endpoint["password"] = _read_password(settings.directory_password_file)
    return endpoint


def _parse(url: str) -> dict[str, Any]:
    if re.match(r"[a-z+-]*sentinel[a-z+-]*://", url, re.IGNORECASE):
        raise InvalidRequest(f"the directory's URL is a Sentinel's, and {NO_SENTINEL}")
    # No message quotes the URL: in a malformed one, the password could be anywhere.
    try:
        parts = urlsplit(url)
        port, options = parts.port, dict(parse_qsl(parts.query, keep_blank_values=True))
        path = re.fullmatch(r"/?([0-9]{0,9})", parts.path)
        known = parts.scheme in ("redis", "rediss")
        if not (known and parts.hostname and path) or port == 0 or parts.fragment:
            raise ValueError
    except ValueError:
        raise InvalidRequest(
            "the directory's URL is malformed; write it as redis://[USER@]HOST[:PORT][/DB], "
            "or with rediss:// for TLS"
        ) from None
    tls = parts.scheme == "rediss"
    if set(options) - set(_TLS_FILES if tls else ()):
        raise InvalidRequest(
            "the directory's URL has an unknown option; redis:// takes none, and rediss:// takes "
            + ", ".join(_TLS_FILES)
        )
    for name, file in options.items():
        if not (os.path.isfile(file) and os.access(file, os.R_OK)):
            raise InvalidRequest(
                f"the directory's {name}, {file!r}, cannot be read; check the path and its mode"
            )
    endpoint = {
        "host": parts.hostname,
        "port": port or 6379,
        "username": unquote(parts.username or "") or None,
        "password": unquote(parts.password or "") or None,
    }
    if database := int(path[1] or 0):
        endpoint["db"] = database
    # Before 6.0, redis-py takes a certificate for any host unless it is told not to.
    return endpoint | ({"ssl": True, "ssl_check_hostname": True, **options} if tls else {})


def _read_password(path: str) -> bytes:
    try:
        password = Path(path).read_bytes().rstrip(b"\r\n")
    except OSError as error:
        raise InvalidRequest(
            f"directory_password_file {path} cannot be read ({error.strerror}); "
            "check the path and its mode"
        ) from None
    if not password:
        raise InvalidRequest(f"directory_password_file {path} is empty; write the password to it")
    return password
