"""Errors that a user can cause, and the status that each has on the wire."""

from typing import TYPE_CHECKING

# The command line and the loader's child process start sooner without importing gRPC.
if TYPE_CHECKING:
    import grpc


class QuantmeshError(Exception):
    """Something that the user can put right. The message names the thing, the cause and the way out."""

    grpc_code = 9  # FAILED_PRECONDITION
    http_status = 400
    # This names the field of the request that is at fault.
    param: str | None = None
    # This is OpenAI's error code, for errors that the status does not identify.
    code: str | None = None


class InvalidArgumentError(QuantmeshError):
    grpc_code = 3  # INVALID_ARGUMENT


class ContextLengthError(InvalidArgumentError):
    code = "context_length_exceeded"
    # Every message begins with these words. They identify the error after it has crossed gRPC, and LangChain and
    # LiteLLM look for them.
    opening = "the prompt is too long, and exceeds the context window"


class NotFoundError(QuantmeshError):
    grpc_code = 5  # NOT_FOUND
    http_status = 404


class UnauthenticatedError(QuantmeshError):
    grpc_code = 16  # UNAUTHENTICATED
    http_status = 401


class PermissionDeniedError(QuantmeshError):
    grpc_code = 7  # PERMISSION_DENIED
    http_status = 403


class TooLargeError(QuantmeshError):
    grpc_code = 8  # RESOURCE_EXHAUSTED
    http_status = 413


class OverloadedError(QuantmeshError):
    """The same call may succeed once others have finished."""

    grpc_code = 8  # RESOURCE_EXHAUSTED
    http_status = 429


class StoreFullError(QuantmeshError):
    """The shard store has no room, even without its unused entries. Only a loader's caller sees this status."""

    grpc_code = 11  # OUT_OF_RANGE


class UnavailableError(QuantmeshError):
    """The same call may succeed later."""

    grpc_code = 14  # UNAVAILABLE
    http_status = 503


class InternalError(QuantmeshError):
    """The request was sound, and the mesh could not compute it."""

    grpc_code = 13  # INTERNAL
    http_status = 500


_BY_CODE = {kind.grpc_code: kind for kind in QuantmeshError.__subclasses__()}


def invalid(param: str, problem: str) -> InvalidArgumentError:
    """Makes the error for a bad value of one option or request field."""
    error = InvalidArgumentError(f"{param}: {problem}")
    error.param = param
    return error


def too_long(tokens: str, max_model_len: int) -> ContextLengthError:
    return ContextLengthError(
        f"{ContextLengthError.opening}: it has {tokens} tokens, and the model's maximum context length is "
        f"{max_model_len}, output included; shorten it"
    )


def from_code(code: int, message: str) -> QuantmeshError:
    """Rebuilds an error from the number of its gRPC status."""
    if code == ContextLengthError.grpc_code and message.startswith(ContextLengthError.opening):
        return ContextLengthError(message)
    return _BY_CODE.get(code, QuantmeshError)(message)


def from_rpc(error: "grpc.RpcError") -> QuantmeshError:
    return from_code(error.code().value[0], error.details() or error.code().name)
