"""Errors that a user can cause, and the status that each has on the wire."""

import grpc

from quantmesh_protos.v1.worker_pb2 import Failure, Output


class QuantmeshError(Exception):
    """Something that the user can put right. The message names the thing, the cause and the way out."""

    grpc_status = grpc.StatusCode.FAILED_PRECONDITION
    http_status = 400
    param: str | None = None  # the request's field that is at fault


class InvalidArgumentError(QuantmeshError):
    grpc_status = grpc.StatusCode.INVALID_ARGUMENT


class NotFoundError(QuantmeshError):
    grpc_status = grpc.StatusCode.NOT_FOUND
    http_status = 404


class UnauthenticatedError(QuantmeshError):
    grpc_status = grpc.StatusCode.UNAUTHENTICATED
    http_status = 401


class PermissionDeniedError(QuantmeshError):
    grpc_status = grpc.StatusCode.PERMISSION_DENIED
    http_status = 403


class TooLargeError(QuantmeshError):
    grpc_status = grpc.StatusCode.RESOURCE_EXHAUSTED
    http_status = 413


class OverloadedError(QuantmeshError):
    """The same call may succeed once others have finished."""

    grpc_status = grpc.StatusCode.RESOURCE_EXHAUSTED
    http_status = 429


class UnavailableError(QuantmeshError):
    """The same call may succeed later."""

    grpc_status = grpc.StatusCode.UNAVAILABLE
    http_status = 503


class InternalError(QuantmeshError):
    """The request was sound, and the mesh could not compute it."""

    grpc_status = grpc.StatusCode.INTERNAL
    http_status = 500


_BY_CODE = {kind.grpc_status.value[0]: kind for kind in QuantmeshError.__subclasses__()}


def invalid(param: str, problem: str) -> InvalidArgumentError:
    error = InvalidArgumentError(f"{param}: {problem}")
    error.param = param
    return error


def code_of(error: QuantmeshError) -> int:
    return int(error.grpc_status.value[0])


def from_code(code: int, message: str) -> QuantmeshError:
    """Rebuild an error from the number of its gRPC status."""
    return _BY_CODE.get(code, QuantmeshError)(message)


def failed(error: QuantmeshError) -> Output:
    return Output(failure=Failure(code=code_of(error), message=str(error)))


def check_output(output: Output) -> Output:
    if output.HasField("failure"):
        raise from_code(output.failure.code, output.failure.message)
    return output


def from_rpc(error: grpc.RpcError) -> QuantmeshError:
    return from_code(error.code().value[0], error.details() or error.code().name)
