"""Calls that return at once, many of them in flight on one stream."""

import concurrent.futures
import contextlib
import math
import threading
import time
from collections.abc import Callable
from typing import Any

from kernelwire._call import Call
from kernelwire._client import DEADLINE_GRACE_SECONDS, Client, warn_of
from kernelwire._errors import DeadlineExceeded, Error
from kernelwire._job import Order
from kernelwire._leases import Lease
from kernelwire._reports import Timing
from kernelwire._runner import Runner
from kernelwire._streams import Answer
from kernelwire._timer import Timer

# For large results, and the arguments of retries. Each is striped over threads of its own already.
_MOVING_THREADS = 2


class Future(concurrent.futures.Future[Any]):
    """A job in flight. `cancel()` succeeds until it is done, and a job that waits never starts.

    Callbacks run on the thread that reads all answers, so they must not wait for another future.
    """

    timing: Timing | None = None
    """Set before the result is."""


class Futures(Runner[Future]):
    """A connection's operations, each returning a `Future`.

    Jobs are answered as they finish, in any order. Arguments are copied or uploaded before a call
    returns, so the caller may then change or release them.
    """

    def __init__(self, client: Client) -> None:
        self._client = client
        # With the time at which each fails if the server has not answered.
        self._pending: dict[concurrent.futures.Future[Any], tuple[Call, float]] = {}
        self._watching = threading.Lock()
        self._timer = Timer()
        self._movers = concurrent.futures.ThreadPoolExecutor(_MOVING_THREADS, "kernelwire-move")

    def _wait(self, timeout: float | None, reading: set[Lease] | None = None) -> None:
        """Return once every future made so far is done, or those that read some tensors."""
        self._client.refuse_if_inherited()
        futures = [
            future
            for future, (call, _) in self._pending.copy().items()
            if reading is None or not reading.isdisjoint(call.leases)
        ]
        if concurrent.futures.wait(futures, timeout).not_done:
            raise DeadlineExceeded("the timeout passed")

    def _run(self, order: Order) -> Future:
        call = self._client.begin(order)
        try:
            self._client.place(call)
            for argument in call.borrowed:
                argument.detach(copy=self._client.retries.outlasts_a_server)
        except BaseException:
            call.end()
            raise
        return self._start(call)

    def _start(self, call: Call) -> Future:
        """Send a call that has been placed."""
        future = Future()
        end = call.deadline.end
        self._pending[future] = call, math.inf if end is None else end + DEADLINE_GRACE_SECONDS
        future.add_done_callback(self._ended)
        self._send(call, future)
        if end is not None and self._watching.acquire(blocking=False):
            self._timer.after(DEADLINE_GRACE_SECONDS, self._watch)
        return future

    def _ended(self, future: concurrent.futures.Future[Any]) -> None:
        call, _ = self._pending[future]
        call.replica.stream.cancel(call.request)
        if future.cancelled():
            # Wakes those who are in wait() or as_completed().
            future.set_running_or_notify_cancel()
        del self._pending[future]

    def _watch(self) -> None:
        """Fail the futures whose timeout the server has let pass, for as long as any has one."""
        for future, (call, deadline) in self._pending.copy().items():
            if deadline <= time.monotonic():
                error = call.labelled(DeadlineExceeded("the server did not answer"))
                _settle(future.set_exception, error)
        self._watching.release()
        needed = any(deadline < math.inf for _, deadline in self._pending.copy().values())
        if needed and self._watching.acquire(blocking=False):
            self._timer.after(DEADLINE_GRACE_SECONDS, self._watch)

    def _send(self, call: Call, future: Future) -> None:
        stream = call.replica.stream
        try:
            stream.start(call.request, lambda answer: self._receive(call, answer, future))
        except Error as error:
            self._receive(call, error, future)

    def _receive(self, call: Call, answer: Answer, future: Future) -> None:
        if isinstance(answer, Error):
            self._failed(call, answer, future)
            return
        results = self._client.results(call, answer)

        def finish() -> None:
            try:
                value = self._client.finish(call, results)
                warn_of(answer.timing)
            except BaseException as failure:
                self._failed(call, failure, future)
            else:
                call.end()
                future.timing = Timing.from_proto(answer, time.perf_counter() - call.started)
                _settle(future.set_result, value)

        if future.done():
            call.end()
        elif call.to_fetch(results):
            self._move(finish)
        else:
            finish()

    def _failed(self, call: Call, failure: BaseException, future: Future) -> None:
        if isinstance(failure, Error) and not future.done():
            try:
                pause = self._client.pause_after(call, failure)
            except Error as error:
                # Its traceback has this frame, and so the arguments, which the future would keep.
                failure = error.copy()
            else:
                self._timer.after(pause, lambda: self._try_again(call, future, wait=False))
                return
        call.end()
        _settle(future.set_exception, failure)

    def _try_again(self, call: Call, future: Future, wait: bool) -> None:
        try:
            if future.done():
                call.end()
            elif self._client.place(call, wait):
                self._send(call, future)
                if future.done():
                    call.replica.stream.cancel(call.request)
            else:
                self._move(lambda: self._try_again(call, future, wait=True))
        except BaseException as failure:
            call.end()
            _settle(future.set_exception, failure)

    def _move(self, transfer: Callable[[], None]) -> None:
        try:
            self._movers.submit(transfer)
        except RuntimeError:
            transfer()  # The pool takes no work once the main thread has returned.


def _settle(setter: Callable[[Any], None], outcome: Any) -> None:
    """Give a future its outcome, unless it has been cancelled or has timed out."""
    with contextlib.suppress(concurrent.futures.InvalidStateError):
        setter(outcome)
