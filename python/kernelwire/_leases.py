"""Keeps a connection's handles alive, and releases those that Python drops."""

import contextlib
import queue
import threading
import time
from collections import deque
from typing import Any

import grpc

from kernelwire._rpc import Rpcs
from kernelwire.v1 import service_pb2

# Two renewals in a row can fail before a lease runs out.
_RENEWALS_PER_LEASE = 3
# Keeps a request far below the smallest message limit.
_HANDLES_PER_REQUEST = 10_000
# An unreachable server frees everything by itself when the leases run out.
_TIMEOUT_SECONDS = 5.0
# A call waits for the release of anything this large, whose memory it may need.
_LARGE_BYTES = 16 << 20


class Lease:
    """Owns a handle, which is released when the last reference to this object goes."""

    def __init__(self, leases: "Leases", handle: str, nbytes: int) -> None:
        self.handle = handle
        self._leases = leases
        self._nbytes = nbytes

    def __del__(self) -> None:
        self._leases.drop(self.handle, self._nbytes)


class Leases:
    """The handles of one connection. Thread-safe."""

    def __init__(self, rpcs: Rpcs) -> None:
        self._rpcs = rpcs
        self._period = _TIMEOUT_SECONDS
        self._held: set[str] = set()
        self._dropped: deque[str] = deque()
        # Until they are released, and not merely until a flush has taken them.
        self._unreleased: set[str] = set()
        self._large_dropped: set[str] = set()
        self._wake: queue.SimpleQueue[None] = queue.SimpleQueue()
        # The garbage collector may close the connection on a thread that holds this.
        self._sending = threading.RLock()
        self._closed = False
        self.released = 0
        """How many handles the server has released."""
        threading.Thread(target=self._keep, name="kernelwire-leases", daemon=True).start()

    def set_duration(self, lease_seconds: float) -> None:
        """Renew often enough for leases of this length."""
        if self._period != lease_seconds / _RENEWALS_PER_LEASE:
            self._period = lease_seconds / _RENEWALS_PER_LEASE
            self._wake.put(None)

    def any_held(self) -> bool:
        """Say whether there is a handle that has not been dropped."""
        return len(self._held) > len(self._dropped)

    def hold(self, handle: str, nbytes: int) -> Lease:
        """Take ownership of a new handle."""
        self._held.add(handle)
        return Lease(self, handle, nbytes)

    def drop(self, handle: str, nbytes: int) -> None:
        """Release a handle soon. It takes no lock, since a destructor calls it."""
        if nbytes >= _LARGE_BYTES:
            self._large_dropped.add(handle)
        self._unreleased.add(handle)
        self._dropped.append(handle)
        self._wake.put(None)

    def flush(self) -> None:
        """Release what has been dropped, and return once the server has."""
        with self._sending:
            handles = [self._dropped.popleft() for _ in range(len(self._dropped))]
            self._held.difference_update(handles)
            self._send(self._rpcs.release, service_pb2.ReleaseRequest, handles)
            self.released += len(handles)
            self._large_dropped.difference_update(handles)
            self._unreleased.difference_update(handles)

    def overtaken(self, released: int) -> bool:
        """Say whether a call may have overtaken a release, given `released` from before it."""
        return bool(self._unreleased) or self.released != released

    def room_to_make(self) -> bool:
        """Say whether much memory is waiting to be released."""
        return bool(self._large_dropped)

    def close(self) -> None:
        """Release every handle."""
        self._dropped.extend(list(self._held))
        self.flush()
        with self._sending:
            self._closed = True
        self._wake.put(None)

    def _keep(self) -> None:
        renewed = time.monotonic()
        while not self._closed:
            with contextlib.suppress(queue.Empty):
                self._wake.get(timeout=max(renewed + self._period - time.monotonic(), 0))
            self.flush()
            if time.monotonic() >= renewed + self._period:
                renewed = time.monotonic()
                with self._sending:
                    request = service_pb2.RenewLeasesRequest
                    self._send(self._rpcs.renew_leases, request, list(self._held))

    def _send(self, method: Any, request: Any, handles: list[str]) -> None:
        with contextlib.suppress(grpc.RpcError):
            for first in range(0, len(handles), _HANDLES_PER_REQUEST):
                if self._closed:
                    return
                some = handles[first : first + _HANDLES_PER_REQUEST]
                method(request(handles=some), timeout=_TIMEOUT_SECONDS)
