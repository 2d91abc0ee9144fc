"""Sends each request to a replica of its model, and to another if that one is lost."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable, Sequence

from quantmesh_gateway.codec import Codec, Prompt
from quantmesh_gateway.generation import Generation
from quantmesh_gateway.replica import Replica, ReplicaLostError
from quantmesh_gateway.router import Model, Router
from quantmesh_protos.errors import InternalError, UnavailableError
from quantmesh_protos.prefixes import name_prefixes
from quantmesh_protos.sampling import SamplingParams
from quantmesh_protos.v1.inference_pb2 import Completion

Pieces = AsyncGenerator[Completion, None]

_WAIT_SECONDS = 120  # for a replica to come back
_PREFIX_TOKENS = 32
_PREFIX_BIAS = 4  # the extra requests that a replica may have, and still be preferred for a prefix
_FATAL_CRASHES = 2


class Dispatcher:
    def __init__(self, router: Router) -> None:
        self.router = router
        self._open = 0

    async def start(self, model: Model, make_prompt: Callable[[Codec], Prompt], params: SamplingParams) -> Pieces:
        """A bad request fails here, before any piece. The caller must close the result."""
        if self.router.stopping:
            raise UnavailableError("this server is stopping")
        _check_scaled(model)

        def prepare() -> tuple[Generation, list[bytes]]:
            prompt = make_prompt(model.text.codec)
            return Generation(model.text, prompt, params), name_prefixes(prompt.token_ids, _PREFIX_TOKENS, [])

        return self._generate(model, *await asyncio.to_thread(prepare))  # a long prompt must not hold up other streams

    async def drain(self) -> None:
        """Refuses new requests, and returns when the open ones have finished."""
        self.router.stopping = True
        while True:
            await asyncio.sleep(0.05)  # also for those that are still being tokenized
            if not self._open:
                return

    async def _generate(self, model: Model, generation: Generation, prefixes: Sequence[bytes]) -> Pieces:
        """A request that got nothing from a lost replica may have killed it, so it next runs alone."""
        self._open += 1
        try:
            suspect, crashes = False, 0
            while crashes < _FATAL_CRASHES:
                replica = await self._choose(model, prefixes)
                submit, suspect, ran_alone = generation.remaining(alone=suspect), True, False
                with contextlib.suppress(ReplicaLostError):
                    async with contextlib.aclosing(replica.run(submit)) as outputs:
                        async for output in outputs:
                            if ran_alone := output.alone:
                                continue
                            suspect, crashes = False, 0
                            yield (piece := generation.advance(output.token_id, output.finish_reason))
                            if piece.finish_reason:
                                return
                crashes += ran_alone
            raise InternalError("this request crashed its worker twice while it ran alone, so it is not tried again")
        finally:
            self._open -= 1

    async def _choose(self, began: Model, prefixes: Sequence[bytes]) -> Replica:
        def ready() -> list[Replica]:
            model = next((model for model in self.router.models if model.name == began.name), None)
            if model is None or model.text.codec is not began.text.codec:
                raise UnavailableError(
                    f"the worker stopped, and {began.name!r} is no longer served as it was; try again"
                )
            return _check_scaled(model).ready

        try:
            async with asyncio.timeout(_WAIT_SECONDS):
                replicas = await self.router.until(ready)
        except TimeoutError:
            raise UnavailableError(f"the model {began.name!r} has no running worker; see quantmesh status") from None
        lightest = min(replica.load for replica in replicas)
        near = [replica for replica in replicas if replica.load <= lightest + _PREFIX_BIAS]
        # Half of the prompt at least, or a shared system prompt would send everything to one replica.
        chosen = min(near, key=lambda each: (-_most_of(each.held(prefixes), len(prefixes)), each.load))
        chosen.remember(prefixes)
        return chosen


def _most_of(part: int, whole: int) -> int:
    return part if 2 * part >= whole else 0


def _check_scaled(model: Model) -> Model:
    if not model.wanted:
        raise UnavailableError(f"the model {model.name!r} is scaled to zero replicas")
    return model
