"""Keeps the prompt encoders of models that are awake.

Each takes tens of megabytes, so a sleeping model has none. It is built again while the model's workers wake.
"""

import asyncio
import ctypes
import gc
import logging
from collections.abc import Awaitable, Callable, Collection

from quantmesh_gateway.text.prompts.encoder import PromptEncoder
from quantmesh_gateway.text.sandbox import Sandbox
from quantmesh_protos.v1.model_pb2 import TextSpec

logger = logging.getLogger(__name__)


class Encoders:
    """Builds encoders, each under the id of its `TextSpec`. `fetch` gets a spec from the controller."""

    def __init__(self, fetch: Callable[[str], Awaitable[TextSpec]]) -> None:
        self._fetch = fetch
        self._sandbox = Sandbox()
        self._opening: dict[str, asyncio.Task[None]] = {}
        self._notices_logged: set[str] = set()
        self.opened: dict[str, PromptEncoder] = {}
        # For each spec from which no encoder can be built, this has the reason.
        self.problems: dict[str, str] = {}

    async def open(self, text_id: str, model_name: str) -> None:
        """Puts an encoder into `opened`, or a reason into `problems`. It raises only what `fetch` does."""
        if text_id not in self.opened and text_id not in self.problems:
            if text_id not in self._opening:
                self._opening[text_id] = asyncio.create_task(self._open(text_id, model_name))
            await asyncio.shield(self._opening[text_id])

    def keep_only(self, text_ids: Collection[str]) -> None:
        if self.opened.keys() - set(text_ids):
            self.opened = {key: encoder for key, encoder in self.opened.items() if key in text_ids}
            asyncio.get_running_loop().call_later(1, _return_memory)

    async def _open(self, text_id: str, model_name: str) -> None:
        try:
            text = await self._fetch(text_id)
            if not text.HasField("pooling"):
                self._sandbox.warm_up()
            encoder = await asyncio.to_thread(self._build, text_id, model_name, text)
        finally:
            del self._opening[text_id]
        if isinstance(encoder, str):
            self.problems[text_id] = encoder
        else:
            self.opened[text_id] = encoder

    def _build(self, text_id: str, model_name: str, text: TextSpec) -> PromptEncoder | str:
        """Builds an encoder, or says what is wrong: one model's text must not hold up the others' routes."""
        try:
            encoder = PromptEncoder(text, self._sandbox)
            if text_id not in self._notices_logged and not text.HasField("pooling"):
                for notice in encoder.chat_template.notices():
                    logger.warning("%s: %s", model_name, notice)
            self._notices_logged.add(text_id)
            return encoder
        except Exception as error:
            # The tokenizers library raises nothing narrower.
            logger.warning("A model's tokenizer cannot be used: %.300r", error)
            return f"{error!s:.300}"


def _return_memory() -> None:
    """Gives the memory of dropped encoders back to the system, which malloc would otherwise keep."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
