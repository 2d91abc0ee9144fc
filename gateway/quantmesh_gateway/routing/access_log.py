"""One line of log for each request. It never holds a prompt, a reply, or an error's message, which may quote either."""

import logging
import re
import time
import traceback
import uuid
from dataclasses import dataclass, field

from quantmesh_protos.errors import InternalError, QuantmeshError

logger = logging.getLogger("quantmesh.requests")

ID_HEADER = "x-request-id"
# As in nginx, this stands in place of a status when the client did not wait for one.
CLIENT_LEFT = "499"


@dataclass
class RequestRecord:
    """What is known of a request, for its line of log and its metrics. It is filled in while the request runs."""

    id: str
    route: str
    model: str = ""
    status: str = CLIENT_LEFT
    prompt_tokens: int = 0
    output_tokens: int = 0
    began: float = field(default_factory=time.monotonic)
    # This stands for the caller's API key, and is empty without one. It is never logged.
    key_digest: str = ""

    def write(self) -> None:
        work = f" model={self.model} prompt={self.prompt_tokens} output={self.output_tokens}" if self.model else ""
        seconds = time.monotonic() - self.began
        logger.info("request=%s route=%s status=%s%s seconds=%.3f", self.id, self.route, self.status, work, seconds)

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
