"""One line of log for each request. It never holds a prompt, a reply, or an error's message, which may quote either."""

import logging
import re
import time
import traceback
import uuid
from dataclasses import dataclass, field

from quantmesh_protos.errors import InternalError

logger = logging.getLogger("quantmesh.requests")

ID_HEADER = "x-request-id"
LEFT = "499"  # in place of a status, for a client that did not wait


@dataclass
class Record:
    id: str
    route: str
    model: str = ""
    status: str = LEFT
    prompt_tokens: int = 0
    output_tokens: int = 0
    began: float = field(default_factory=time.monotonic)
    key_digest: str = ""  # Stands for the caller's API key, and is empty without one. It is never logged.

    def write(self) -> None:
        work = f" model={self.model} prompt={self.prompt_tokens} output={self.output_tokens}" if self.model else ""
        seconds = time.monotonic() - self.began
        logger.info("request=%s route=%s status=%s%s seconds=%.3f", self.id, self.route, self.status, work, seconds)

    def blame(self, error: Exception) -> InternalError:
        """Logs a fault of ours, and gives what the client is told."""
        frames = "".join(traceback.format_tb(error.__traceback__))
        logger.error("request=%s failed with %s\n%s", self.id, type(error).__name__, frames)
        return InternalError(f"the server failed; its log has the cause under the request id {self.id}")


def request_id(offered: str | bytes | None) -> str:
    """Picks a request's id: the client's own, if that is fit for a log."""
    text = offered.decode("latin-1") if isinstance(offered, bytes) else offered or ""
    return text if re.fullmatch(r"[\w.:-]{1,128}", text, re.ASCII) else uuid.uuid4().hex
