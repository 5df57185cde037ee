"""The asyncio interface. Its methods never block the event loop, but operators on tensors do.

async with await kw.aio.connect("host:50051") as gpu:
    table = await gpu.put(embeddings)
    pooled = await asyncio.gather(*(gpu.gather_reduce(table, batch) for batch in batches))
"""

import asyncio
import time
from collections.abc import Coroutine
from contextvars import ContextVar
from typing import Any, Self

from numpy.typing import ArrayLike, NDArray

from kernelwire import _connection
from kernelwire._call import Call
from kernelwire._errors import DeadlineExceeded
from kernelwire._job import Order
from kernelwire._leases import Lease
from kernelwire._reports import ServerInfo, Timing
from kernelwire._rpc import Deadline
from kernelwire._runner import Runner
from kernelwire._values import Progress, RemoteTensor

__all__ = ["Connection", "connect", "local"]


class Connection(Runner[Coroutine[Any, Any, _connection.Result]]):
    """`kernelwire.Connection` with coroutines. Cancelling a task cancels its job."""

    def __init__(self, blocking: _connection.Connection) -> None:
        self.blocking = blocking
        """The same connection, with the blocking interface. The two share their tensors."""
        self._client = blocking._client
        self._last: ContextVar[Timing | None] = ContextVar("last_timing", default=None)
        # The tensors of calls that have begun and are not yet sent, each with an event for that.
        self._unsent: dict[asyncio.Event, set[Lease]] = {}

    @property
    def last_timing(self) -> Timing | None:
        """The timing of this task's last successful call, if it has made one."""
        return self._last.get()

    async def info(self) -> ServerInfo:
        """Describe the server, its device and its load."""
        return await asyncio.to_thread(self.blocking.info)

    async def replicas(self) -> list["Connection"]:
        """Return a connection to each replica that serves now."""
        return list(map(Connection, await asyncio.to_thread(self.blocking.replicas)))

    async def put(
        self, array: ArrayLike, *, timeout: float | None = None, progress: Progress | None = None
    ) -> RemoteTensor:
        """Copy an array of any size to the server, where it stays."""
        return await asyncio.to_thread(self.blocking.put, array, timeout=timeout, progress=progress)

    async def get(
        self,
        tensor: RemoteTensor,
        out: NDArray[Any] | None = None,
        *,
        timeout: float | None = None,
        progress: Progress | None = None,
    ) -> NDArray[Any]:
        """Fetch a tensor's values, as `RemoteTensor.numpy` does."""
        return await asyncio.to_thread(tensor.numpy, out, timeout=timeout, progress=progress)

    async def synchronize(self, *, timeout: float | None = None) -> float:
        """Wait for the calls that have begun and the server's jobs; return the seconds taken."""
        started, deadline = time.perf_counter(), Deadline(timeout)
        try:
            async with asyncio.timeout(deadline.left()):
                for sent in list(self._unsent):
                    await sent.wait()
        except TimeoutError:
            raise DeadlineExceeded("the timeout passed") from None
        await asyncio.to_thread(self.blocking.synchronize, timeout=deadline.left())
        return time.perf_counter() - started

    async def close(self) -> None:
        """Cancel the jobs in flight, release the tensors, and stop a private server."""
        await asyncio.to_thread(self.blocking.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _run(self, order: Order) -> _connection.Result:
        call = self._client.begin(order)
        if call.donated or not self._client.place(call, wait=False):
            await self._place(call)
        future = self.blocking.futures._start(call)
        value = await asyncio.wrap_future(future)
        self._last.set(future.timing)
        return value

    async def _place(self, call: Call) -> None:
        """The caller must send the call before it next waits."""
        donated = {tensor._lease for tensor in call.donated}
        readers = [sent for sent, read in self._unsent.items() if read & donated]
        sent = asyncio.Event()
        self._unsent[sent] = set(call.leases)
        try:
            await _follow(readers, call)
            if not self._client.place(call, wait=False):
                await self._place_in_a_thread(call)
        finally:
            del self._unsent[sent]
            sent.set()

    async def _place_in_a_thread(self, call: Call) -> None:
        placing = asyncio.get_running_loop().run_in_executor(None, self._client.place, call)
        try:
            await asyncio.shield(placing)
        except BaseException:
            # A cancelled task leaves at once, but the thread has the call until it is done.
            placing.add_done_callback(lambda done: _abandon(call, done))
            raise


async def _follow(readers: list[asyncio.Event], call: Call) -> None:
    """Wait until the earlier calls that read what `call` donates have been sent."""
    try:
        for sent in readers:
            await sent.wait()
    except BaseException:
        call.end()
        raise


def _abandon(call: Call, placing: "asyncio.Future[bool]") -> None:
    call.end()
    placing.exception()  # Or asyncio would log it.


async def connect(*args: Any, **kwargs: Any) -> Connection:
    """Connect to a server, with the arguments of `kernelwire.connect`."""
    return Connection(await asyncio.to_thread(_connection.connect, *args, **kwargs))


async def local(*flags: str, **kwargs: Any) -> Connection:
    """Start a private server and connect to it, as `kernelwire.local` does."""
    return Connection(await asyncio.to_thread(_connection.local, *flags, **kwargs))
