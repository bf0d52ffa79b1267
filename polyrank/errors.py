"""The errors that Polyrank raises on purpose. Each message names the cause."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from pydantic import ValidationError


class PolyrankError(Exception):
    """The base of Polyrank's own errors. `param` names the request field at fault, where there is one."""

    index: int | None = None  # of the request at fault, among those that were given together

    def __init__(self, message: str, param: str | None = None) -> None:
        # Both may quote JSON, whose escapes can spell half of a surrogate pair. UTF-8 cannot carry that.
        super().__init__(message.encode(errors="backslashreplace").decode())
        self.param = param and param.encode(errors="backslashreplace").decode()


class ConfigError(PolyrankError):
    """The model or the settings cannot be served."""


class RequestError(PolyrankError):
    """The caller sent something that cannot be answered."""


class ContextLengthError(RequestError):
    """A prompt and its answer do not fit in the context. If known, it has at least `tokens` where `room` would fit."""

    def __init__(self, message: str, param: str | None = None, tokens: int = 0, room: int = 0) -> None:
        super().__init__(message, param)
        self.tokens = tokens
        self.room = room


class AdapterError(RequestError):
    """An adapter cannot be read, or cannot be served exactly."""


class NotFoundError(RequestError):
    """Nothing has that name, or nothing that the caller is allowed to see."""


class ForbiddenError(RequestError):
    """The tenant or the adapter is suspended."""


class ConflictError(RequestError):
    """The change is not possible as things stand, such as removing a version that is serving."""


class LimitError(RequestError):
    """A tenant is over a limit, or the server is full. `headers` say when to try again, and `limit` names the limit."""

    def __init__(self, message: str, headers: Mapping[str, str], limit: str) -> None:
        super().__init__(message)
        self.headers = headers
        self.limit = limit


class EngineError(PolyrankError):
    """The engine failed while it ran a request."""


class UnavailableError(EngineError):
    """The engine has stopped or stalled, or the server is shutting down."""


class LoadError(EngineError):
    """An adapter's copy to the device failed. The error that it came from says why."""

    def __init__(self, digest: str) -> None:
        super().__init__(digest)
        self.digest = digest


class StorageError(PolyrankError):
    """The state folder is full, or damaged."""


class UnreachableError(UnavailableError, StorageError):
    """The shared state cannot be reached for now."""


def context_limit(length: int) -> str:
    """Returns OpenAI's sentence for a prompt that is too long. Clients look for it, to shorten a chat and retry."""
    return f"This model's maximum context length is {length} tokens"


def describe(error: ValidationError) -> tuple[str, str | None]:
    """Returns the most specific complaint in a validation error, and the field that it is about."""
    worst = max(error.errors(include_input=False), key=lambda complaint: len(complaint["loc"]))
    # A union's branches appear in the path under names such as `list[int]`; they mean nothing to the caller.
    path = [str(step) for step in worst["loc"] if "[" not in str(step) and step not in ("str", "int", "float", "bool")]
    field = ".".join(path) or None
    reason = "this field is not supported" if worst["type"] == "extra_forbidden" else worst["msg"]
    reason = reason.removeprefix("Value error, ")
    return (f"{field}: {reason}" if field else reason), field


@contextmanager
def validating_request() -> Iterator[None]:
    """Turns a validation error in the block into a `RequestError`, as the caller's fault."""
    try:
        yield
    except ValidationError as error:
        raise RequestError(*describe(error)) from error
