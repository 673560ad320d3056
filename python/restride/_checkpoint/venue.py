"""Where the two sides of a weight sync meet: at a path, or in PyTorch's store at host:port."""

import errno
import hmac
import ipaddress
import os
import re
import socket
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from restride._checkpoint.sources import StrPath

HOST_AND_PORT = re.compile(r"(?:tcp://)?(?:\[([^/]+)\]|([^/:]*)):(\d+)", re.ASCII)
KEY = "restride/weights"
PATIENCE = timedelta(seconds=5)


class Venue:
    """A store is open to all who reach it, so it gets only the ranks' ports, and those signed."""

    # Without them, ranks on this host are treated as those on others are.
    takes_shortcuts = True

    def __init__(self, op: str, address: StrPath, token: str | bytes | None, sends: bool) -> None:
        if not isinstance(address, str | os.PathLike):
            raise TypeError(f"{op}: the address is {address!r}; it must be a path, or 'host:port'")
        if not isinstance(token, str | bytes | None):
            raise TypeError(f"{op}: the token has type {type(token).__name__}; it must be a string")
        self.address, self.host = os.fspath(address), ""
        self.token = (token.encode() if isinstance(token, str) else token) or None
        self._op, self._sends, self._store, self._looked_at = op, sends, None, 0.0
        found = HOST_AND_PORT.fullmatch(address) if isinstance(address, str) else None
        if found is None:
            self.address = os.path.abspath(self.address)
            return
        self.host, self._port = found[1] or found[2], int(found[3])
        if not self.host or not 0 < self._port < 65536:
            raise ValueError(f"{op}: {address!r} needs a host, and a port from 1 to 65535")
        if not self.token:
            raise ValueError(f"{op}: {address!r} is open to the network; give both sides a token")
        if sends:
            self.host = self._resolve()
            if ipaddress.ip_address(self.host).is_unspecified:
                raise ValueError(f"{op}: {address!r} is every interface; name the one to use")

    def _resolve(self) -> str:
        """Both sides take the same of several addresses."""
        try:
            found = socket.getaddrinfo(self.host, self._port, type=socket.SOCK_STREAM)
        except socket.gaierror as error:
            raise OSError(f"{self._op}: cannot find host {self.host!r}: {error}") from None
        return str(min(found, key=lambda entry: entry[0])[4][0])

    def sign(self, text: str) -> str:
        return hmac.new(self.token or b"", text.encode(), "sha256").hexdigest()

    def _join_store(self) -> Any:
        import torch.distributed as dist

        # The store's own client would retry and complain.
        socket.create_connection((host := self._resolve(), self._port), 1).close()
        return dist.TCPStore(host, self._port, timeout=PATIENCE)

    def publish(self, text: str) -> None:
        import torch.distributed as dist

        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        try:
            listener = socket.create_server((self.host, self._port), family=family, backlog=4096)
        except OSError as refusal:
            try:
                store = self._join_store()
            except (OSError, RuntimeError):
                why = f"cannot listen at {self.address}, and no store serves there"
                raise OSError(
                    refusal.errno, f"{self._op}: {why}: {os.strerror(refusal.errno or 0)}"
                ) from None
        else:
            store = dist.TCPStore(
                self.host,
                self._port,
                None,
                True,
                PATIENCE,
                False,
                master_listen_fd=listener.detach(),
            )
        store.set(KEY, self.sign("directory " + text) + text)
        self._store = store

    def look_up(self) -> str | None:
        time.sleep(max(self._looked_at + 0.2 - time.monotonic(), 0))
        self._looked_at = time.monotonic()
        try:
            store = self._join_store()
            if not store.check([KEY]):
                return None
            entry = store.get(KEY)
        except (OSError, RuntimeError):
            return None
        text: str = entry[64:].decode(errors="replace")
        if hmac.compare_digest(entry[:64], self.sign("directory " + text).encode()):
            return text
        if self._sends:
            return None
        raise OSError(errno.EACCES, f"receive: the sender at {self.address!r} has another token")

    def connect(
        self, rank: int, own_host: str, write: Callable[[bytes], None], read: Callable[[], bytes]
    ) -> Any:
        from restride import _gloo

        return _gloo.Pair(rank, own_host, write, read)

    def close(self) -> None:
        self._store = None
