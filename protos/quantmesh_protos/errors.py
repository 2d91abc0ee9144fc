"""Errors that a user can cause, and the status that each has on the wire."""

import grpc


class QuantmeshError(Exception):
    """Something that the user can put right. The message names the thing, the cause and the way out."""

    grpc_status = grpc.StatusCode.FAILED_PRECONDITION
    http_status = 400


class InvalidArgumentError(QuantmeshError):
    grpc_status = grpc.StatusCode.INVALID_ARGUMENT


class NotFoundError(QuantmeshError):
    grpc_status = grpc.StatusCode.NOT_FOUND
    http_status = 404


class UnavailableError(QuantmeshError):
    """The same call may succeed later."""

    grpc_status = grpc.StatusCode.UNAVAILABLE
    http_status = 503


class InternalError(QuantmeshError):
    """The request was sound, and the mesh could not compute it."""

    grpc_status = grpc.StatusCode.INTERNAL
    http_status = 500


_BY_CODE = {
    kind.grpc_status.value[0]: kind for kind in (InvalidArgumentError, NotFoundError, UnavailableError, InternalError)
}


def code_of(error: QuantmeshError) -> int:
    return int(error.grpc_status.value[0])


def from_code(code: int, message: str) -> QuantmeshError:
    """Rebuild an error from the number of its gRPC status."""
    return _BY_CODE.get(code, QuantmeshError)(message)


def from_rpc(error: grpc.RpcError) -> QuantmeshError:
    return from_code(error.code().value[0], error.details() or error.code().name)
