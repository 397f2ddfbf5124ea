"""Keeps other sites' pages out, by the Host and Origin headers that a browser sends for them.

A page can POST to any address, and its Origin gives it away. It can also point a name of its own at this machine
(DNS rebinding), which makes its Origin look like ours, and then its Host gives it away.
"""

import ipaddress
import re
import socket
from collections.abc import Mapping, Sequence
from contextlib import suppress

from ffnserve_ir.errors import quoted

from ...core.settings import Settings
from ...errors import RequestError

HOST, ORIGIN, FETCH_SITE = BROWSER_HEADERS = b"host", b"origin", b"sec-fetch-site"
ANY_HOST = "*"
_AUTHORITY = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+?)\.?)(?::\d*)?", re.ASCII)


class HostGuard:
    def __init__(self, names: Sequence[str] = (), *, checks_host: bool) -> None:
        """`names` may be a Host or an Origin. Without `checks_host`, any Host is answered."""
        self._names = [name for name in names if name != ANY_HOST]
        self._checks_host = checks_host and ANY_HOST not in names
        self._last_host: bytes | None = None

    @classmethod
    def of(cls, settings: Settings, *, has_key: bool, is_tcp: bool = True) -> "HostGuard":
        """A key keeps a rebinding page out by itself, and a server on another address has names that we cannot know."""
        if is_tcp and not has_key and is_loopback(settings.host):
            return cls([*settings.allowed_hosts, settings.host.lower()], checks_host=True)
        return cls(settings.allowed_hosts, checks_host=bool(settings.allowed_hosts))

    def check(self, headers: Mapping[bytes, bytes]) -> None:
        """Raises RequestError unless the request is for a name of ours, from a page of ours or from no page."""
        host = headers.get(HOST)
        if host != self._last_host:
            if host and self._checks_host and not self._is_ours(_name(host)):
                raise _forbidden(f"this server does not answer to the Host {quoted(host.decode('latin-1'))}")
            self._last_host = host
        # A proxy may have rewritten Host, and then only the browser knows that the page is ours.
        if ORIGIN in headers and headers.get(FETCH_SITE) != b"same-origin":
            authority = headers[ORIGIN].partition(b"://")[2].lower()
            name = _name(authority)
            is_same = bool(name) and authority == (host or b"").lower()
            if not is_same and (_is_local(name) or not self._is_listed(name)):
                raise _forbidden(f"a page of {quoted(headers[ORIGIN].decode('latin-1'))} may not call this server")

    def _is_ours(self, name: str) -> bool:
        with suppress(ValueError):
            ipaddress.ip_address(name)  # No site can point an address anywhere else.
            return True
        return _is_local(name) or self._is_listed(name)

    def _is_listed(self, name: str) -> bool:
        return any(name.endswith(each[1:]) if each.startswith("*.") else name == each for each in self._names)


def is_loopback(host: str) -> bool:
    """Whether a server that listens on this address or name can be reached only from its own machine."""
    return all(ipaddress.ip_address(found[4][0]).is_loopback for found in socket.getaddrinfo(host, None))


def _name(authority: bytes) -> str:
    """Drops the port, which a tunnel may have changed. What is malformed has no name."""
    found = _AUTHORITY.fullmatch(authority.decode("latin-1").lower()) if len(authority) <= 300 else None
    return found[1] or found[2] if found else ""


def _is_local(name: str) -> bool:
    """Every program on this machine has these names, so they never make another port's page ours."""
    with suppress(ValueError):
        return ipaddress.ip_address(name).is_loopback
    return name == "localhost" or name.endswith(".localhost")


def _forbidden(what: str) -> RequestError:
    return RequestError("forbidden", f"{what}; if that name is yours, add it to --allowed-hosts")
