"""Moves a large tensor's bytes: striped over several connections, or through shared memory."""

import contextlib
import functools
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TypeAlias

import grpc
import numpy as np
from google.protobuf.message import Message
from numpy.typing import NDArray

from kernelwire._duplex import Duplex
from kernelwire._errors import Internal, NotFound, translation
from kernelwire._rpc import Deadline, Rpcs
from kernelwire._shared import STAGING_BYTES, SharedMemory
from kernelwire._slices import WriteEncoder, decode_read
from kernelwire._values import Progress
from kernelwire.v1.service_pb2 import (
    GetServerInfoRequest,
    ReadTensorRequest,
    SharedRange,
    WriteTensorRequest,
)

Bytes: TypeAlias = NDArray[np.uint8]

INLINE_BYTES = 1 << 20
"""Up to here, the round trips of a bulk transfer cost more than an ordinary message's copies."""

# A stripe costs a thread and a round trip, so it carries at least this much.
_STRIPE_BYTES = 4 << 20
# An array in shared memory needs no copy; it is cut up only to report progress.
_DIRECT_BYTES = 256 << 20
# How long a bulk connection may take to say which server it reached.
_CHECK_SECONDS = 2.0


@dataclass
class Transfer(ABC):
    """`data` on its way to or from a tensor. Stripes take pieces of it in turn."""

    handle: str
    start: int
    """Where in the tensor's bytes `data` begins."""
    data: Bytes
    deadline: Deadline
    progress: Progress | None
    failure: BaseException | None = None
    """The first, which stops all stripes."""
    _lock: threading.Lock = field(default_factory=threading.Lock)
    _taken: int = 0
    _done: int = 0

    @abstractmethod
    def by_slices(self, rpcs: Rpcs, slice_bytes: int, stripes: int) -> None:
        """Move pieces in messages until none are left."""

    @abstractmethod
    def by_region(
        self, rpcs: Rpcs, offset: int, piece: Bytes, region: Bytes, place: SharedRange | None
    ) -> None:
        """Move one piece through `region`, which is at `place` and may be the piece itself."""

    def pieces(self, size: int) -> Iterator[tuple[int, Bytes]]:
        """Yield pieces that no stripe has taken, each with its offset in the tensor."""
        while self.failure is None:
            with self._lock:
                first, self._taken = self._taken, min(self._taken + size, self.data.size)
            if first == self.data.size:
                return
            yield self.start + first, self.data[first : first + size]

    def report(self, nbytes: int) -> None:
        """Tell the caller that more bytes have moved."""
        if self.progress is None:
            return
        with self._lock, self.watched():
            self._done += nbytes
            self.progress(self._done, self.data.size)

    def take_failure(self) -> BaseException:
        """Return the failure to raise. Its traceback leads here, so keeping it would be a cycle."""
        failure, self.failure = self.failure, Internal("the transfer has failed")
        assert failure is not None
        return failure

    def watched(self) -> "_Watch":
        """Return a context that keeps an exception in `failure` instead of raising it."""
        return _Watch(self)


@dataclass
class _Watch:
    """No generator, whose frame would tie the exception into a cycle from Python 3.12 on."""

    transfer: Transfer

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, failure: BaseException | None, traceback: object) -> bool:
        if failure is not None:
            first = self.transfer.failure
            # A stripe that fails discards an upload, which the others may report first.
            if first is None or isinstance(first, NotFound) or not isinstance(failure, Exception):
                self.transfer.failure = translation(failure) or failure
        return True


class Upload(Transfer):
    """Fills a new tensor."""

    def by_slices(self, rpcs: Rpcs, slice_bytes: int, stripes: int) -> None:
        """Write slices on one call."""
        encoder = WriteEncoder(self.handle)
        with Duplex(rpcs, "WriteTensor", self.deadline.left()) as call:
            for offset, piece in self.pieces(slice_bytes):
                if not call.send(encoder.encode(offset, piece)):
                    break
                self.report(piece.size)
            list(call.replies())

    def by_region(
        self, rpcs: Rpcs, offset: int, piece: Bytes, region: Bytes, place: SharedRange | None
    ) -> None:
        """Put the piece in the region, and have the server take it."""
        if region is not piece:
            region[:] = piece
        request = WriteTensorRequest(handle=self.handle, offset=offset, shared=place)
        _call(rpcs, "WriteTensor", request, self.deadline)


class Download(Transfer):
    """Fills `data`."""

    def by_slices(self, rpcs: Rpcs, slice_bytes: int, stripes: int) -> None:
        """Read a stripe's share on one call."""
        for start, piece in self.pieces(-(-self.data.size // stripes)):
            request = ReadTensorRequest(handle=self.handle, offset=start, length=piece.size)
            filled = 0
            with Duplex(rpcs, "ReadTensor", self.deadline.left()) as call:
                call.send(request.SerializeToString())
                for message in call.replies():
                    offset, data = decode_read(message)
                    size = data.size
                    if self.failure is not None:
                        return
                    if offset != start + filled or filled + size > piece.size:
                        break
                    piece[filled : filled + size] = data
                    filled += size
                    self.report(size)
            if filled != piece.size:
                raise Internal("the server's slices do not cover the range that was read")

    def by_region(
        self, rpcs: Rpcs, offset: int, piece: Bytes, region: Bytes, place: SharedRange | None
    ) -> None:
        """Have the server fill the region, and take the piece from it."""
        request = ReadTensorRequest(
            handle=self.handle, offset=offset, length=piece.size, shared=place
        )
        _call(rpcs, "ReadTensor", request, self.deadline)
        if region is not piece:
            piece[:] = region


def _call(rpcs: Rpcs, method: str, request: Message, deadline: Deadline) -> None:
    with Duplex(rpcs, method, deadline.left()) as call:
        call.send(request.SerializeToString())
        list(call.replies())


@functools.cache
def _keep_freed_slices() -> None:
    """Have glibc reuse the memory of slices, instead of faulting it in again under the GIL.

    It returns free memory to the kernel beyond twice the largest block that it has freed so far.
    """
    np.empty(16 << 20, np.uint8)


class Bulk:
    """The bulk connections to one server. Thread-safe."""

    def __init__(self, control: Rpcs, shared: SharedMemory, connections: int) -> None:
        self._control = control
        self._shared = shared
        self.slice_bytes = INLINE_BYTES
        """The server's, once it has described itself."""
        # A channel connects when it is first used.
        self._stripes = [Rpcs(control.endpoint) for _ in range(connections)]

    def move(self, transfer: Transfer) -> None:
        """Carry out a transfer. No thread touches its data after this returns or raises."""
        if transfer.data.size <= INLINE_BYTES:
            with transfer.watched():
                transfer.by_slices(self._control, self.slice_bytes, stripes=1)
        else:
            _keep_freed_slices()
            stripes = self._stripes[: -(-transfer.data.size // _STRIPE_BYTES)]
            threads = [
                threading.Thread(target=self._carry, args=(transfer, stripe, len(stripes)))
                for stripe in stripes[1:]
            ]
            with transfer.watched():
                for thread in threads:
                    thread.start()
            self._carry(transfer, stripes[0], len(stripes))
            while threads:
                with transfer.watched():
                    if threads[-1].is_alive():
                        threads[-1].join()
                    threads.pop()
        if transfer.failure is not None:
            raise transfer.take_failure()

    def close(self) -> None:
        """Close the connections."""
        for stripe in self._stripes:
            stripe.channel.close()

    def _carry(self, transfer: Transfer, stripe: Rpcs, stripes: int) -> None:
        direct = self._shared.range_of(transfer.data, transfer.handle) is not None
        lent = (
            contextlib.nullcontext()
            if direct
            else self._shared.staging(transfer.handle, transfer.deadline)
        )
        with transfer.watched(), lent as staging:
            if not direct and staging is None:
                transfer.by_slices(self._checked(stripe, transfer), self.slice_bytes, stripes)
                return
            for offset, piece in transfer.pieces(_DIRECT_BYTES if direct else STAGING_BYTES):
                region = piece if staging is None else staging[: piece.size]
                place = self._shared.range_of(region, transfer.handle)
                transfer.by_region(self._control, offset, piece, region, place)
                transfer.report(piece.size)

    def _checked(self, stripe: Rpcs, transfer: Transfer) -> Rpcs:
        """Return `stripe` if it reached the tensor's server, and else the connection that did."""
        timeout = min(transfer.deadline.left() or _CHECK_SECONDS, _CHECK_SECONDS)
        with contextlib.suppress(grpc.RpcError):
            info = stripe.get_server_info(GetServerInfoRequest(), timeout=timeout).info
            if transfer.handle.startswith(info.instance):
                return stripe
        return self._control
