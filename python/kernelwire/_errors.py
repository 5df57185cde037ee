"""The errors and warnings that calls raise."""

import copy
from collections.abc import Iterable
from typing import Any, Self

import grpc

# gRPC has no code for a call that never left the client, only these words.
_NEVER_CONNECTED = "failed to connect to all addresses"


class Error(Exception):
    """A failed call.

    Attributes:
        retryable: Whether the same call may succeed later.
        not_run: Whether it is known to have had no effect, since it was refused or never sent.
        request_id: The job's, or "".
        traceparent: Likewise.
    """

    request_id = ""
    traceparent = ""

    def __init__(self, message: str, retryable: bool = False, not_run: bool = False) -> None:
        super().__init__(message)
        self.retryable = retryable
        self.not_run = not_run

    def copy(self) -> Self:
        """Return the same error with no traceback, for another caller to raise."""
        return copy.copy(self)


class InvalidArgument(Error, ValueError):
    """A wrong shape, dtype, option or index value."""


class NotFound(Error):
    """A handle that is released, expired or another server's."""


class ResourceExhausted(Error):
    """Over a memory, size or queue limit."""


class Unavailable(Error):
    """The server cannot be reached, is draining, or has lost its device."""

    @property
    def _refused(self) -> bool:
        """Whether the server itself turned the call away, as it does once it is stopping."""
        return self.not_run and _NEVER_CONNECTED not in str(self)


class DeadlineExceeded(Error):
    """The call's `timeout` passed."""


class Cancelled(Error):
    """The call was cancelled, or its connection closed."""


class Unauthenticated(Error):
    """The server did not accept the caller's credentials."""


class Unimplemented(Error):
    """The server does not have the operation or the option."""


class Internal(Error):
    """A fault in the server."""


class ServerWarning(UserWarning):
    """A step did something other than what was asked, such as raising `eps` to its floor."""


_BY_STATUS: dict[grpc.StatusCode, type[Error]] = {
    grpc.StatusCode.INVALID_ARGUMENT: InvalidArgument,
    grpc.StatusCode.NOT_FOUND: NotFound,
    grpc.StatusCode.RESOURCE_EXHAUSTED: ResourceExhausted,
    grpc.StatusCode.UNAVAILABLE: Unavailable,
    grpc.StatusCode.DEADLINE_EXCEEDED: DeadlineExceeded,
    grpc.StatusCode.CANCELLED: Cancelled,
    grpc.StatusCode.UNAUTHENTICATED: Unauthenticated,
    grpc.StatusCode.UNIMPLEMENTED: Unimplemented,
}
_BY_NUMBER = {status.value[0]: kind for status, kind in _BY_STATUS.items()}


def from_wire(code: int, message: str, retryable: bool, not_run: bool) -> Error:
    """Return the error with a gRPC status number."""
    kind = _BY_NUMBER.get(code, Internal)
    return kind(message, retryable or kind is Unavailable, not_run)


def from_status(code: int, message: str, trailers: Iterable[tuple[str, Any]] | None) -> Error:
    """Return the error that a whole RPC ended with."""
    keys = {key for key, _ in trailers or ()}
    not_run = "kernelwire-not-run" in keys or message.startswith(_NEVER_CONNECTED)
    return from_wire(code, message, "kernelwire-retryable" in keys, not_run)


def translation(failure: object) -> Error | None:
    """Return our error for one of gRPC's, and None for any other."""
    if isinstance(failure, grpc.RpcError):
        call: Any = failure
        return from_status(call.code().value[0], call.details() or "", call.trailing_metadata())
    if isinstance(failure, ValueError) and str(failure).startswith("Cannot invoke RPC"):
        return Cancelled("the connection is closed")
    return None


class translated:  # noqa: N801
    """A context that raises gRPC's errors as ours."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, failure: Any, traceback: object) -> None:
        if ours := translation(failure):
            try:
                raise ours from None
            finally:
                del ours  # Its traceback leads to this frame.
