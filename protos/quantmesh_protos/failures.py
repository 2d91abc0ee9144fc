"""Carries an error as one request's output, so that it does not end the stream that other requests share."""

from quantmesh_protos.errors import QuantmeshError, from_code
from quantmesh_protos.v1.worker_pb2 import Failure, Output


def failed(error: QuantmeshError) -> Output:
    return Output(failure=Failure(code=error.grpc_code, message=str(error)))


def check_output(output: Output) -> Output:
    """Returns the output, or raises the error that it carries."""
    if output.HasField("failure"):
        raise from_code(output.failure.code, output.failure.message)
    return output


def is_last(output: Output) -> bool:
    return bool(output.finish_reason) or output.HasField("failure")
