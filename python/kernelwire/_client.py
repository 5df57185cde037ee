"""What the blocking, futures and asyncio interfaces share: calls, and their retries.

A job goes through `begin`, and then for each attempt `place`, `send`, `results` and `finish`, with
`pause_after` between attempts. Any other RPC goes through `on_home`.

A repeated field is sliced before it is iterated over, which spares protobuf an `IndexError`.
"""

import itertools
import math
import operator
import os
import sys
import threading
import time
import traceback
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from kernelwire._bulk import INLINE_BYTES, Download
from kernelwire._call import Call
from kernelwire._dtypes import as_bytes, numpy_dtype, wire_dtype
from kernelwire._errors import (
    Cancelled,
    Error,
    InvalidArgument,
    NotFound,
    ServerWarning,
    Unavailable,
    translated,
)
from kernelwire._job import Job, Order
from kernelwire._recipes import ArrayRecipe, upload
from kernelwire._replica import Replica
from kernelwire._reports import ServerInfo
from kernelwire._retries import Backoff, RetryPolicy, lacks_memory
from kernelwire._rpc import Deadline, Endpoint
from kernelwire._runner import Resident
from kernelwire._servers import open_servers
from kernelwire._values import Progress, RemoteTensor
from kernelwire._views import View
from kernelwire.v1 import job_pb2, service_pb2, tensor_pb2

T = TypeVar("T")

DEADLINE_GRACE_SECONDS = 0.25
"""The server enforces a timeout. The client gives up this much later, in case it never answers."""

BENCHMARK: ContextVar[tuple[service_pb2.Benchmark, list[Sequence[float]]] | None] = ContextVar(
    "benchmark", default=None
)
"""Set inside `benchmark`: what to ask of the server, and where its times go."""

# A job may be what brought its replica down, so it is not offered to all the others in turn.
_MAX_REPLICAS_LOST = 2


class Client:
    """Everything that talks to a connection's servers. It closes when dropped. Thread-safe."""

    _parent: "Client | None" = None
    """Of a dependant, which would otherwise close when its parent is dropped."""

    def __init__(
        self,
        entries: Sequence[Endpoint],
        timeout: float | None,
        connections: int,
        retries: RetryPolicy,
        on_close: Callable[[], object] = lambda: None,
    ) -> None:
        if connections < 1:
            raise InvalidArgument(f"connections is {connections}, but must be at least 1")
        self._connections = connections
        self._owner = os.getpid()
        self.retries = retries
        self.servers = open_servers(entries, connections, timeout)
        self.closed = threading.Event()
        self.last: ContextVar[tuple[service_pb2.RunResponse, float] | None] = ContextVar(
            "last_timing", default=None
        )
        """The answer to a thread's last blocking call, and its round trip."""
        self._closers = [self.closed.set, self.servers.close, on_close]
        self.close = weakref.finalize(self, _close, self._owner, self._closers)

    def refuse_if_inherited(self) -> None:
        """Raise in a forked child, which has none of our threads but shares our staging memory."""
        if os.getpid() != self._owner:
            raise InvalidArgument(
                f"this connection belongs to process {self._owner}, and does not survive a fork; "
                'start workers with the "spawn" method, and connect in each',
                not_run=True,
            )

    def dependant(self, endpoint: Endpoint, timeout: float | None) -> "Client":
        """Return a client of one replica, with the same settings, which `close` closes too."""
        client = Client([endpoint], timeout, self._connections, self.retries)
        client._parent = self
        self._closers.insert(1, client.close)
        return client

    def on_home(
        self, attempt: Callable[[Replica], T], deadline: Deadline, handle: str | None = None
    ) -> T:
        """Return `attempt(replica)`, with retries, so it must do no harm if it runs twice.

        The replica is the one that has `handle`, and failing that the home. `attempt` calls
        `replica.rpcs`, and passes any new handle to `replica.hold`.
        """
        self.refuse_if_inherited()
        backoff, flush = None, False
        while True:
            replica = self.servers.holder(handle)
            self._make_ready(replica, flush or replica.leases.room_to_make())
            released = replica.leases.released
            try:
                with translated():
                    return attempt(replica)
            except Error as failure:
                error = self._noted(replica, failure)
                if lacks_memory(error) and not flush and replica.leases.overtaken(released):
                    flush = True
                    continue
                backoff = backoff or Backoff(self.retries, deadline)
                pause = backoff.pause() if self.retries.allows(error, repeatable=True) else None
                if pause is None:
                    raise error.copy() from None
            self.closed.wait(pause)

    def flush(self) -> None:
        """Release what has been dropped, and return once the servers have."""
        if os.getpid() != self._owner:
            return  # In a forked child, the tensors are its parent's.
        for replica in self.servers.answering():
            replica.leases.flush()

    def info(self) -> ServerInfo:
        """Ask the home to describe itself, once it has released all that was dropped."""
        self.flush()
        return self.on_home(lambda replica: replica.describe(None), Deadline())

    def synchronize(self, deadline: Deadline) -> None:
        """Wait for the jobs that any replica has accepted."""

        def wait(home: Replica) -> None:
            for replica in {home, *self.servers.answering()}:
                try:
                    with translated():
                        replica.rpcs.synchronize(service_pb2.SynchronizeRequest(), deadline.left())
                except (Unavailable, Cancelled):
                    # Another replica that has gone has no jobs left.
                    if replica is home:
                        raise

        self.on_home(wait, deadline)

    def put(
        self, array: NDArray[Any], deadline: Deadline, progress: Progress | None
    ) -> RemoteTensor:
        """Make a resident tensor from an array in the wire's form."""
        lease = self.on_home(lambda home: upload(home, array, deadline, progress), deadline)
        return RemoteTensor(self, lease, array.dtype, View.row_major(array.shape), whole=True)

    def get(
        self,
        tensor: RemoteTensor,
        out: NDArray[Any] | None,
        timeout: float | None,
        progress: Progress | None,
    ) -> NDArray[Any]:
        """Fetch a tensor's values."""
        deadline = Deadline(timeout)
        if out is None:
            out = np.empty(tensor.shape, tensor.dtype)
        elif (out.shape, out.dtype) != (tensor.shape, tensor.dtype):
            raise InvalidArgument(
                f"out is {out.dtype} {out.shape}, but the tensor is {tensor.dtype} {tensor.shape}"
            )
        elif not (out.flags.c_contiguous and out.flags.writeable):
            raise InvalidArgument("out must be writable and in C order, with no gaps")
        if not tensor._view.contiguous:
            tensor = self.pack(tensor, timeout)
        lease = tensor._held()
        self.on_home(
            lambda holder: _download(holder, tensor, out, deadline, progress),
            deadline,
            lease.handle,
        )
        return out

    def pack(self, view: RemoteTensor, timeout: float | None = None) -> Any:
        """Copy a view on the server, in row-major order."""
        order = Order.of_job(Job(), [view], {"keep": True, "timeout": timeout})
        return self.run(self.begin(order))[0]

    def resident(self) -> Resident:
        """Return the operations that keep their results."""
        return Resident(self)

    def call(self, order: Order) -> Any:
        """Make a caller's blocking call, and return what the caller gets."""
        benchmark = BENCHMARK.get()
        if benchmark is not None:
            # Each repeat must find the same tensors.
            order.options["keep"], order.job._donated = True, frozenset()
        call = self.begin(order)
        if benchmark is not None:
            call.request.run.benchmark.CopyFrom(benchmark[0])
        value, response = self.run(call)
        timing = response.timing
        self.last.set((response, time.perf_counter() - call.started))
        if benchmark is not None:
            benchmark[1].append(timing.repeat_seconds)
        warn_of(timing)
        return value

    def begin(self, order: Order) -> Call:
        """Write the request. This never waits: large arguments are uploaded by `place`."""
        self.refuse_if_inherited()
        options = order.options
        call = Call(order, Deadline(options.get("timeout")))
        run = call.request.run
        run.max_inline_bytes = INLINE_BYTES
        if options:
            run.priority = _priority(options.get("priority", 0))
            run.request_id = _label("request_id", options.get("request_id"))
            run.traceparent = _label("traceparent", options.get("traceparent"))
        job = run.job
        job.steps.extend(order.job._steps)
        for name in dict.fromkeys(order.outputs):
            output = job.outputs.add()
            output.name = name
            if options.get("keep") or name in order.job._kept:
                output.keep, call.repeatable = True, False
        room, inputs = INLINE_BYTES, job.inputs
        for name, source in order.job._inputs.items():
            entry = inputs.add()
            entry.name = name
            if not isinstance(source, np.ndarray):
                if isinstance(source, RemoteTensor):
                    _refer(entry, source, call)
                else:
                    call.need(source, entry, "handle")
                    call.at_home = True
            elif source.nbytes > room:
                argument = ArrayRecipe(source, options.get("progress"))
                call.need(argument, entry, "handle")
                call.borrowed.append(argument)
            else:
                room -= source.nbytes
                tensor = entry.tensor
                tensor.dtype = wire_dtype(source.dtype)
                tensor.shape.extend(source.shape)
                tensor.data = source.tobytes()
        if order.job._program is not None:
            call.need(order.job._program, job, "program")
            call.at_home = True
        if order.job._weak or order.job._donated:
            _mark_inputs(job, call)
        return call

    def run(self, call: Call) -> tuple[Any, service_pb2.RunResponse]:
        """Make a blocking call's attempts. Return what the caller gets, and the answer."""
        try:
            while True:
                self.place(call)
                try:
                    response = self.send(call)
                    return self.finish(call, self.results(call, response)), response
                except Error as error:
                    pause = self.pause_after(call, error)
                self.closed.wait(pause)
        finally:
            call.end()

    def place(self, call: Call, wait: bool = True) -> bool:
        """Choose an attempt's replica, and give that the handles that the job needs, with retries.

        Without `wait`, return False instead of talking to a server.
        """
        while True:
            replica = self.servers.only or self._choose(call)
            call.replica = replica
            # Were such a job lost in a broken connection, none could tell that it never arrived.
            check = not call.repeatable and self.retries.outlasts_a_server and replica.is_quiet()
            flush = replica in call.flush_on or replica.leases.room_to_make()
            if not wait and (check or flush or not call.is_supplied()):
                return False
            try:
                self._make_ready(replica, flush)
                call.released = replica.leases.released
                if check:
                    replica.describe(call.deadline.left())
                if call.needs:
                    call.supply()
                if call.deadline.end is not None:
                    call.request.run.timeout_seconds = call.deadline.left() or 0
                return True
            except Error as error:
                if not wait:
                    return False
                pause = self.pause_after(call, error, sent=False)
            self.closed.wait(pause)

    def send(self, call: Call) -> service_pb2.RunResponse:
        """Send the request and wait for its answer."""
        if call.deadline.end is None:
            return call.replica.blocking.run(call.request, call.repeatable)
        run = call.request.run
        with translated():
            timeout = run.timeout_seconds + DEADLINE_GRACE_SECONDS
            response: service_pb2.RunResponse = call.replica.rpcs.run(run, timeout)
        return response

    def results(self, call: Call, response: service_pb2.RunResponse) -> dict[str, Any]:
        """Take ownership of a job's results, and give up what was donated. This never waits."""
        for tensor in call.donated:
            tensor._lease = None
        results = {}
        for result in response.results[:]:
            if result.HasField("resident"):
                call.has_resident_results = True
                results[result.name] = self._adopt(call.replica, result.resident)
            else:
                results[result.name] = _array(result.tensor)
        return results

    def finish(self, call: Call, results: dict[str, Any]) -> Any:
        """Fetch the results that were too large to come inline, and return what the caller gets."""
        for name in call.to_fetch(results):
            results[name] = self._fetch(call, results[name])
        return call.order.arrange([results[name] for name in call.order.outputs])

    def pause_after(self, call: Call, error: Error, sent: bool = True) -> float:
        """Return the seconds until a failed call's next attempt, or raise what the caller gets.

        `sent` is False if the failure came before the job itself was sent. This never waits.
        """
        call.replica.calls.discard(call)
        error = self._noted(call.replica, error)
        if sent and isinstance(error, NotFound) and call.suspect_a_restart(error):
            return 0
        if (
            lacks_memory(error)
            and call.replica not in call.flush_on
            and call.replica.leases.overtaken(call.released)
        ):
            call.flush_on |= {call.replica}
            return 0
        if lacks_memory(error) and call.stateless and self.retries.seconds > 0:
            call.too_full |= {call.replica}
            if not call.too_full.issuperset(self.servers.serving()):
                return 0
        if not sent:
            error.not_run = error.not_run or isinstance(error, Unavailable)
        elif isinstance(error, Unavailable) and not error.not_run:
            call.lost_on |= {call.replica.endpoint}
        if self.retries.allows(error, call.repeatable) and len(call.lost_on) < _MAX_REPLICAS_LOST:
            call.backoff = call.backoff or Backoff(self.retries, call.deadline)
            if (pause := call.backoff.pause()) is not None:
                return pause
        # An earlier attempt may have run.
        error.not_run = error.not_run and not call.lost_on
        raise call.labelled(error.copy()) from None

    def _choose(self, call: Call) -> Replica:
        if call.replica is not None and call in call.replica.calls:
            return call.replica
        if call.stateless:
            replica = self.servers.least_busy(avoid=call.too_full)
        else:
            replica = self.servers.holder(call.leases[0].handle if call.leases else None)
        replica.calls_begun += 1
        replica.calls.add(call)
        return replica

    def _make_ready(self, replica: Replica, flush: bool) -> None:
        """Raise if closed. With `flush`, return once the memory of dropped tensors is free."""
        if self.closed.is_set():
            raise Cancelled("the connection is closed")
        if flush:
            replica.leases.flush()

    def _noted(self, replica: Replica, error: Error) -> Error:
        """Tell the servers of a failure, and return it as the caller should see it.

        Here and in the callers, an error that a variable holds is never one that was raised. That
        would be a cycle through the traceback, which keeps the arguments until a collection.
        """
        error = error.copy()
        if isinstance(error, Cancelled) and not self.closed.is_set():
            error = Unavailable(f"the server went away: {error}", retryable=True)
        if isinstance(error, Unavailable):
            self.servers.failed(replica, error)
        return error

    def _fetch(self, call: Call, result: RemoteTensor) -> NDArray[Any]:
        progress = call.order.options.get("progress")
        try:
            if not call.repeatable:
                return self.get(result, None, call.deadline.left(), progress)
            # Running the job again needs no particular replica, as fetching again would.
            out = np.empty(result.shape, result.dtype)
            _download(call.replica, result, out, call.deadline, progress)
            return out
        except NotFound as error:
            raise Unavailable(f"the server lost a result: {error}", retryable=True) from None
        except Error as error:
            error.not_run = False  # That was said of the fetch. The job has run.
            raise

    def _adopt(self, replica: Replica, resident: tensor_pb2.ResidentTensor) -> RemoteTensor:
        dtype, view = numpy_dtype(resident.dtype), View.row_major(tuple(resident.shape[:]))
        lease = replica.hold(resident.handle, math.prod(view.shape) * dtype.itemsize)
        return RemoteTensor(self, lease, dtype, view, whole=True)


def _download(
    replica: Replica,
    tensor: RemoteTensor,
    out: NDArray[Any],
    deadline: Deadline,
    progress: Progress | None,
) -> None:
    lease, start = tensor._held(), tensor._view.offset * out.itemsize
    replica.bulk.move(Download(lease.handle, start, as_bytes(out), deadline, progress))


def warn_of(timing: job_pb2.Timing) -> None:
    """Raise the steps' warnings, from the first frame outside this package."""
    for number, step in enumerate(timing.steps[:]):
        for warning in step.warnings or ():
            frames = (
                frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe())
            )
            depth = sum(1 for _ in itertools.takewhile(_is_ours, frames))
            message = f"step {number} ({step.operation}): {warning}"
            warnings.warn(message, ServerWarning, stacklevel=depth + 1)


def _is_ours(filename: str) -> bool:
    return Path(filename).is_relative_to(Path(__file__).parent)


def _close(owner: int, closers: Sequence[Callable[[], object]]) -> None:
    if os.getpid() != owner:
        return  # A forked child is exiting, and the tensors are its parent's.
    for close in closers:
        close()


def _priority(priority: int) -> int:
    if not isinstance(priority, int | np.integer) or abs(priority) >= 1 << 31:
        raise InvalidArgument(f"priority is {priority!r}, but must be a 32-bit integer")
    return operator.index(priority)


def _label(keyword: str, text: str | None) -> str:
    if text is not None and not isinstance(text, str):
        raise InvalidArgument(f"{keyword} must be a string, not {type(text).__name__}")
    return text or ""


def _refer(entry: job_pb2.Input, tensor: RemoteTensor, call: Call) -> None:
    lease = tensor._held()
    call.leases.append(lease)
    entry.handle = lease.handle
    if not tensor._whole:
        entry.view.shape.extend(tensor.shape)
        entry.view.strides.extend(tensor._view.strides)
        entry.view.offset = tensor._view.offset


def _mark_inputs(message: job_pb2.Job, call: Call) -> None:
    """Say which inputs are weak, and which of the donated ones the server may overwrite."""
    job = call.order.job
    uses = Counter(entry.handle for entry in message.inputs)
    for entry in message.inputs:
        entry.weak = entry.name in job._weak
        tensor = job._inputs[entry.name]
        if entry.name in job._donated and isinstance(tensor, RemoteTensor):
            call.donated += (tensor,)
            entry.donate = uses[entry.handle] == 1 and tensor._has_memory_to_itself()
            call.repeatable &= not entry.donate


def _array(tensor: tensor_pb2.Tensor) -> Any:
    """Return a writable array, or a NumPy scalar for rank 0."""
    array = np.ndarray(tensor.shape[:], numpy_dtype(tensor.dtype), bytearray(tensor.data))
    return array if array.ndim else array[()]
