"""One line of log for each request. It never holds a prompt, a reply, or an error's message, which may quote either."""

import logging
import re
import time
import traceback
import uuid
from dataclasses import dataclass, field
from urllib.parse import quote

from quantmesh_protos.errors import InternalError, QuantmeshError

logger = logging.getLogger("quantmesh.requests")

ID_HEADER = "x-request-id"
# As in nginx, this stands in place of a status when the client did not wait for one.
CLIENT_LEFT = "499"
_PATH_CHARACTERS = 200


@dataclass
class RequestRecord:
    """What is known of a request, for its line of log and its metrics. It is filled in while the request runs."""

    id: str
    route: str
    model: str = ""
    status: str = CLIENT_LEFT
    prompt_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    preemptions: int = 0
    began: float = field(default_factory=time.monotonic)
    # These count from `began`: until a worker first ran the request, and until its first token.
    queue_seconds: float | None = None
    first_token_seconds: float | None = None
    # This stands for the caller's API key, and is empty without one. Only the key's label is logged.
    key_digest: str = ""
    key_label: str = ""
    # This is set if the path is not one of the fixed routes.
    path: str = ""

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.began

    def note_running(self) -> None:
        if self.queue_seconds is None:
            self.queue_seconds = self.seconds

    def note_preemption(self, cause: str) -> None:
        self.preemptions += 1
        logger.info("request=%s was preempted, since %s", self.id, cause)

    def write(self) -> None:
        fields: dict[str, object] = {"request": self.id, "route": self.route, "status": self.status}
        if self.model:
            fields |= {"model": self.model, "prompt": self.prompt_tokens, "output": self.output_tokens}
        fields["seconds"] = f"{self.seconds:.3f}"
        if self.queue_seconds is not None:
            fields["queued"] = f"{self.queue_seconds:.3f}"
        if self.first_token_seconds is not None:
            fields |= {"first_token": f"{self.first_token_seconds:.3f}", "cached": self.cached_tokens}
        # Quoting keeps a path from forging a field or a line.
        path = quote(self.path[:_PATH_CHARACTERS], safe="/:", errors="replace")
        optional = {"preempted": self.preemptions, "key": self.key_label, "path": path}
        fields |= {name: value for name, value in optional.items() if value}
        logger.info("%s", " ".join(f"{name}={value}" for name, value in fields.items()))

    def error_for_client(self, error: Exception) -> QuantmeshError:
        """Gives the error that the client is told. An unexpected one is logged, and only its request is named."""
        if isinstance(error, QuantmeshError):
            return error
        frames = "".join(traceback.format_tb(error.__traceback__))
        logger.error("request=%s failed with %s\n%s", self.id, type(error).__name__, frames)
        return InternalError(f"the server failed; its log has the cause under the request id {self.id}")


def request_id(offered: str | bytes | None) -> str:
    """Picks a request's id: the client's own, if that is fit for a log."""
    text = offered.decode("latin-1") if isinstance(offered, bytes) else offered or ""
    return text if re.fullmatch(r"[\w.:-]{1,128}", text, re.ASCII) else uuid.uuid4().hex
