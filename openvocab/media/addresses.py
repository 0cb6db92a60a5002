"""HTTP and RTSP addresses, and how they are named without their secrets."""

import re
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from urllib.parse import unquote, urlsplit

from openvocab.errors import UserError

_SCHEMES = ("http", "https", "rtsp", "rtsps")
# A known scheme counts with a mistyped "//" too. One letter is a drive of Windows.
_ADDRESS = re.compile(r"\s*((https?|rtsps?)(:|//)|[a-z][a-z0-9+.-]+://)", re.IGNORECASE)
_LOGIN = re.compile(r"[^/\\:@]{2,}:.*@", re.DOTALL)
# Some cameras take their password in the path, as in /user=admin&password=1234.
_PARAMETERS = re.compile(r";.*|[^/;]*=.*", re.DOTALL)
_MALFORMED = (
    "An address must look like rtsp://USER:PASSWORD@HOST:PORT/PATH, in which the scheme and the host are required. "
    "Inside any of these parts write @ as %40, and in a password write / as %2F, ? as %3F and # as %23."
)


@dataclass(frozen=True)
class Address:
    """An address that the user typed.

    name: the scheme, host, port and path, without the user, the password and any parameters. It is safe to show.
    url: all of it, for opening it and for nothing else.
    """

    name: str
    url: str = field(repr=False)

    def __str__(self) -> str:
        return self.name

    @property
    def is_rtsp(self) -> bool:
        """Whether it is RTSP, and not HTTP."""
        return self.name.startswith("rtsp")

    @property
    def file_name(self) -> str:
        """The last part of the path in `name`, or else the host. It may hold any character."""
        parts = urlsplit(self.name)
        return unquote(PurePosixPath(parts.path).name) or parts.netloc.replace(".", "-")


def is_address(text: str) -> bool:
    """Tell whether a SOURCE is meant as an address, be it a valid one or not."""
    return bool(_ADDRESS.match(text))


def refuse_login(text: str) -> None:
    """Refuse a text that starts with USER:PASSWORD@, as an address without its scheme does, and don't repeat it."""
    if _LOGIN.match(text):
        raise UserError(_MALFORMED)


def parse_address(text: str) -> Address:
    """Check an address. A refusal never repeats it, since there is no telling which part is then the password."""
    text = text.strip()
    try:
        parts = urlsplit(text)
        _ = parts.port  # raises unless it is a number
    except ValueError:
        raise UserError(_MALFORMED) from None
    if parts.scheme and parts.scheme not in _SCHEMES:
        raise UserError(f"{parts.scheme}:// addresses are not read. Give a file, or an address of HTTP or RTSP.")
    if not parts.hostname or "@" in parts.path + parts.query + parts.fragment or not text.isprintable():
        raise UserError(_MALFORMED)
    host = parts.netloc.rpartition("@")[2]
    name = f"{parts.scheme}://{host}{_PARAMETERS.sub('', parts.path)}"
    return Address(name, parts.scheme + text[len(parts.scheme) :])  # FFmpeg knows a scheme only in lower case
