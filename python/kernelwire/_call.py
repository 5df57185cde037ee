"""A job on its way, through all of its attempts."""

import time
from typing import Any

from kernelwire._errors import Error, NotFound
from kernelwire._job import Order
from kernelwire._leases import Lease
from kernelwire._lines import explain
from kernelwire._recipes import ArrayRecipe, Recipe
from kernelwire._replica import Replica
from kernelwire._retries import Backoff
from kernelwire._rpc import Deadline, Endpoint
from kernelwire._values import RemoteTensor
from kernelwire.v1.service_pb2 import RunStreamRequest

# A balancer that sends each RPC to another server would look like restarts without end.
_MAX_RESTARTS = 3


class Call:
    """An order, its request, and what its attempts have come to. One thread has it at a time."""

    replica: Replica = None  # type: ignore[assignment]
    """Of the current attempt, once the call has been placed."""
    repeatable = True
    """Cleared for a job that must not run twice, since it keeps or consumes a tensor."""
    at_home = False
    """Set for a job that goes to the home although it names no tensor and keeps none."""
    donated: tuple[RemoteTensor, ...] = ()
    has_resident_results = False
    lost_on: frozenset[Endpoint] = frozenset()
    """Where an attempt was sent and never answered."""
    too_full: frozenset[Replica] = frozenset()
    """The replicas that lacked the memory for it."""
    released = 0
    """The replica's count of released handles when the current attempt began."""
    flush_on: frozenset[Replica] = frozenset()
    """The replicas where an attempt overtook a release and lacked memory, so the next waits."""
    backoff: Backoff | None = None
    _not_found: NotFound | None = None
    _suspicions = 0

    def __init__(self, order: Order, deadline: Deadline) -> None:
        self.started = time.perf_counter()
        self.order = order
        self.deadline = deadline
        self.request = RunStreamRequest()
        self.leases: list[Lease] = []
        """Keeps the arguments resident until the end, even if the caller releases them."""
        self.needs: list[tuple[Recipe, Any, str]] = []
        self.borrowed: list[ArrayRecipe] = []
        """Those of the needs that read the caller's arrays."""
        self._supplied: list[Lease] = []

    @property
    def stateless(self) -> bool:
        """Whether any replica can take the job."""
        if self.at_home or self.leases or not self.repeatable:
            return False
        # Each device has a clock of its own.
        return not any(step.HasField("mark") for step in self.request.run.job.steps)

    def need(self, recipe: Recipe, message: Any, field: str) -> None:
        """Have each attempt put the recipe's handle in a field of a part of the request."""
        self.needs.append((recipe, message, field))

    def is_supplied(self) -> bool:
        """Say whether `supply` has no need to talk to the server."""
        made = (recipe.made_on(self.replica) for recipe, _, _ in self.needs)
        return self._not_found is None and all(made)

    def supply(self) -> None:
        """Write the needed handles into the request, and make those that the replica lacks."""
        if self._not_found is not None:
            self.replica.describe(self.deadline.left())
            not_found, self._not_found = self._not_found, None
            if all(self.replica.has(lease.handle) for lease in self._supplied):
                raise not_found
        self._supplied = [recipe.on(self.replica, self.deadline) for recipe, _, _ in self.needs]
        for lease, (_, message, field) in zip(self._supplied, self.needs, strict=True):
            setattr(message, field, lease.handle)

    def suspect_a_restart(self, error: NotFound) -> bool:
        """Say whether the missing handle may be one to make again, which `supply` finds out."""
        if not self.needs or self._suspicions == _MAX_RESTARTS:
            return False
        self._suspicions += 1
        self._not_found = error.copy()
        return True

    def to_fetch(self, results: dict[str, Any]) -> list[str]:
        """Return the names of results that the server kept only because they are large."""
        if not self.has_resident_results:
            return []
        resident = [name for name, value in results.items() if isinstance(value, RemoteTensor)]
        kept = {output.name for output in self.request.run.job.outputs if output.keep}
        return [name for name in resident if name not in kept]

    def labelled(self, error: Error) -> Error:
        """Give an error the job's request id and trace context, and the user's line."""
        run = self.request.run
        error.request_id, error.traceparent = run.request_id, run.traceparent
        return explain(error, self.order.job._lines)

    def end(self) -> None:
        """Let go of the arguments. A traceback or a future may hold the call for long."""
        if self.replica is not None:
            self.replica.calls.discard(self)
        for argument in self.borrowed:
            argument.forget()
        self.leases, self.needs, self.borrowed, self._supplied = [], [], [], []
