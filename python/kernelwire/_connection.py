"""The blocking interface."""

import math
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from kernelwire import _addresses
from kernelwire._client import BENCHMARK, Client
from kernelwire._credentials import Credentials, Pem
from kernelwire._dtypes import as_array, numpy_dtype, wire_dtype
from kernelwire._errors import Cancelled, InvalidArgument, NotFound, Unavailable
from kernelwire._futures import Futures
from kernelwire._job import Order
from kernelwire._local import LocalServer
from kernelwire._operations.base import Argument
from kernelwire._operations.linalg import LIST_ALGORITHMS, parse_algorithm
from kernelwire._reports import Distribution, ServerInfo, Timing
from kernelwire._retries import RetryPolicy
from kernelwire._rpc import Deadline, Endpoint
from kernelwire._runner import Runner
from kernelwire._traced import TRACING
from kernelwire._values import Progress, RemoteTensor
from kernelwire.v1 import service_pb2

Result: TypeAlias = NDArray[Any] | Any
"""An array; with `keep=True`, a `RemoteTensor`; from a call with several results, a tuple."""

# More bulk connections gain nothing, since Python's threads then wait for each other.
_CONNECTIONS = 4
_CONNECT_SECONDS = 10.0
# Long enough for a server to restart.
_RETRY_SECONDS = 10.0


class Connection(Runner[Result]):
    """A connection to a server or its replicas, from `connect` or `local`. Threads may share it.

    Closing it, or leaving its `with` block, releases its tensors.
    """

    def __init__(self, client: Client, server: LocalServer | None = None) -> None:
        self._client = client
        self._marks: dict[str, int] = {}
        self._replicas: dict[Endpoint, Connection] = {}
        self._finding_replicas = threading.Lock()
        self.futures = Futures(client)
        """The same operations, returning futures."""
        self.server = server
        """The private server of a `local` connection."""

    @property
    def last_timing(self) -> Timing | None:
        """The timing of this thread's or task's last successful call, if it has made one."""
        last = self._client.last.get()
        return None if last is None else Timing.from_proto(*last)

    def info(self) -> ServerInfo:
        """Describe the server, its device and its load. Of several replicas, that is the home."""
        return self._client.info()

    def replicas(self, *, timeout: float | None = _CONNECT_SECONDS) -> list["Connection"]:
        """Return a connection to each replica that serves now, for work that fans out.

        Each stays with its replica, owns its tensors, and closes with this connection at the
        latest. A replica gives the same connection each time.
        """
        client = self._client
        client.refuse_if_inherited()
        if client.closed.is_set():
            raise Cancelled("the connection is closed")
        with self._finding_replicas:
            client.servers.survey(timeout)
            found = {}
            for endpoint in (each.endpoint for each in client.servers.serving()):
                known = self._replicas.get(endpoint)
                if known is None or known._client.closed.is_set():
                    try:
                        known = Connection(client.dependant(endpoint, timeout))
                    except Unavailable:
                        continue  # It has gone since the survey.
                found[endpoint] = known
            self._replicas = found
        if not found:
            raise Unavailable("no replica serves", retryable=True)
        return list(found.values())

    def put(
        self, array: ArrayLike, *, timeout: float | None = None, progress: Progress | None = None
    ) -> RemoteTensor:
        """Copy an array of any size to the server, where it stays."""
        return self._client.put(as_array(array), Deadline(timeout), progress)

    def shared_empty(
        self, shape: int | Sequence[int], dtype: DTypeLike = np.float32
    ) -> NDArray[Any]:
        """Return an uninitialised array that moves to and from the device with no copy on the host.

        Pass it to `put`, as an argument, or as `out` of `RemoteTensor.numpy`. Where the server
        shares no memory with this client, it is an ordinary array.
        """
        sizes, element = np.broadcast_shapes(shape), numpy_dtype(wire_dtype(dtype))
        nbytes, deadline = math.prod(sizes) * element.itemsize, Deadline()
        region = self._client.on_home(lambda home: home.shared.allocate(nbytes, deadline), deadline)
        return np.empty(sizes, element) if region is None else region.view(element).reshape(sizes)

    def synchronize(self, *, timeout: float | None = None) -> float:
        """Wait for this connection's futures and the server's jobs; return the seconds taken."""
        started, deadline = time.perf_counter(), Deadline(timeout)
        self.futures._wait(deadline.left())
        self._client.synchronize(deadline)
        return time.perf_counter() - started

    def mark(self, name: str) -> None:
        """Note the device's time under `name`, once this connection's futures are done."""
        self.futures._wait(None)
        self._marks[name] = int(self.device_time())

    def elapsed(self, start: str, end: str) -> float:
        """Return the seconds from one mark to another."""
        try:
            return (self._marks[end] - self._marks[start]) / 1e9
        except KeyError as missing:
            raise NotFound(f"there is no mark named {missing}") from None

    def benchmark(
        self,
        call: Callable[..., object],
        /,
        *args: Any,
        repeats: int = 30,
        cold_cache: bool = False,
        **kwargs: Any,
    ) -> Distribution:
        """Time `call(*args, **kwargs)`, which makes one or more calls on this connection.

        The server runs each once to warm up, and then `repeats` times between device events.
        Results stay on the server. With `cold_cache`, it overwrites the device's last-level cache
        before each repeat.
        """
        times: list[Sequence[float]] = []
        wanted = service_pb2.Benchmark(repeats=repeats, cold_cache=cold_cache)
        token = BENCHMARK.set((wanted, times))
        try:
            call(*args, **kwargs)
        finally:
            BENCHMARK.reset(token)
        if not times:
            raise InvalidArgument("the function to benchmark ran no operation")
        return Distribution(tuple(map(sum, zip(*times, strict=True))))

    def matmul_algorithms(
        self, a: Argument, b: Argument, **keywords: Any
    ) -> list[dict[str, int | str]]:
        """Run `matmul` once, and return cuBLASLt's candidates for it, the likeliest first.

        Each is a dict of attributes, which `matmul` takes as its `algorithm`. The list is empty
        where the library has no part in the product.
        """
        if TRACING.get() is not None:
            raise InvalidArgument("matmul_algorithms needs values, so a program cannot call it")
        self.matmul(a, b, **{**keywords, "algorithm": LIST_ALGORITHMS, "keep": True})
        steps = self.last_timing.steps if self.last_timing else ()
        lines = "".join(step.choices.get("candidates", "") for step in steps).splitlines()
        return [parse_algorithm(line) for line in lines]

    def close(self) -> None:
        """Cancel the jobs in flight, release the tensors, and stop a private server."""
        self._client.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run(self, order: Order) -> Result:
        if order.job._donated:
            # A future's job travels on another stream, so this one could overtake it.
            donated = [order.job._inputs[name] for name in order.job._donated]
            leases = {each._held() for each in donated if isinstance(each, RemoteTensor)}
            self.futures._wait(order.options.get("timeout"), leases)
        return self._client.call(order)


def connect(
    address: str | Sequence[str] = "127.0.0.1:50051",
    *,
    token: str | None = None,
    ca: Pem | None = None,
    cert: Pem | None = None,
    key: Pem | None = None,
    server_name: str | None = None,
    tls: bool | None = None,
    timeout: float | None = _CONNECT_SECONDS,
    retry_seconds: float = _RETRY_SECONDS,
    connections: int = _CONNECTIONS,
) -> Connection:
    """Connect to a server, or to several replicas.

    Args:
        address: `HOST:PORT` or `unix:PATH`, or several, in a list or with commas between them.
            Each address that a name resolves to is a replica.
        token: The bearer token.
        ca: The authorities that may sign the server's certificate, in place of the public ones.
            Like `cert` and `key`, it is the path of a PEM file or its contents.
        cert: The client's certificate, for mutual TLS.
        key: Its key, unless that is in `cert`.
        server_name: The name in the server's certificate, if it is not the address's.
        tls: By default TLS is on with `ca`, `cert` or `server_name`, and whenever a token would
            leave this host.
        timeout: Seconds to wait for the first answer.
        retry_seconds: How long a call that is safe to repeat goes on trying after its first
            failure. 0 turns retries off.
        connections: How many connections large tensors are striped over.
    """
    credentials = Credentials(token, ca, cert, key, server_name, tls)
    entries = [Endpoint(entry, credentials) for entry in _addresses.parse(address)]
    return Connection(Client(entries, timeout, connections, RetryPolicy(retry_seconds)))


def local(*flags: str, device: str = "auto", retry_seconds: float = _RETRY_SECONDS) -> Connection:
    """Start a private server and connect to it. It stops with the connection or this process.

    Args:
        *flags: More flags for `kernelwire-server`, such as `"--streams=2"`.
        device: `"cuda"`, `"cpu"`, or `"auto"` for CUDA where there is a usable GPU.
        retry_seconds: How long a job that a full queue refuses goes on trying.
    """
    retries = RetryPolicy(retry_seconds, server_may_return=False)
    # The server ends with this process, so no pause in it, such as a debugger's, need end a lease.
    server = LocalServer(f"--lease_seconds={365 * 24 * 3600}", *flags, device=device)
    try:
        entries = [Endpoint(server.address, Credentials())]
        return Connection(Client(entries, None, _CONNECTIONS, retries, server.stop), server)
    except BaseException:
        server.stop()
        raise
