"""Picks the replica for a prompt: the one that need compute least of it, unless that is far busier than another.

A gateway remembers what it has sent each replica lately. That says nothing after a restart of either, or of a prompt
that came through another gateway. So where there is a choice of nodes, it then asks what their stores have.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from quantmesh_gateway.routing.connection import ReplicaConnection
from quantmesh_protos.block_hashes import extend_block_hashes
from quantmesh_protos.v1.inference_pb2 import TokenIds
from quantmesh_protos.v1.vision_pb2 import Image
from quantmesh_protos.v1.worker_pb2 import Group

# Prompts are compared in blocks of this many tokens.
_BLOCK_TOKENS = 32
# A replica with a prompt's prefix is preferred while it has at most this many more requests than the least busy one.
_MAX_EXTRA_LOAD = 4
# A shorter prompt is computed sooner than the nodes could be asked about it.
_MIN_TOKENS_TO_ASK = 128
_ASK_SECONDS = 1


@dataclass(frozen=True)
class RoutedPrompt:
    # This has the prompt alone, with what else is in its key.
    group: Group
    block_hashes: Sequence[bytes]

    @classmethod
    def create(
        cls, token_ids: Sequence[int], cache_salt: str, adapter: str, images: Sequence[Image] = ()
    ) -> "RoutedPrompt":
        keys = [Image(digest=image.digest, positions=image.positions[:1]) for image in images]
        group = Group(prompts=[TokenIds(ids=token_ids)], cache_salt=cache_salt, adapter=adapter, images=keys)
        return cls(group, extend_block_hashes([], token_ids, _BLOCK_TOKENS, (cache_salt + adapter).encode(), keys))

    @property
    def tokens(self) -> int:
        """The tokens in its whole blocks."""
        return len(self.block_hashes) * _BLOCK_TOKENS

    def worth(self, cached_tokens: int) -> int:
        """Counts cached tokens only from half of the prompt on, or a shared system prompt would draw every request."""
        return cached_tokens if 2 * cached_tokens >= self.tokens else 0


async def ask_nodes(replicas: Sequence[ReplicaConnection], prompt: RoutedPrompt) -> dict[str, int]:
    """Gives the tokens of a prompt that each node has. It is empty if the gateway has no need to know."""
    candidates = _not_too_busy(replicas)
    one_by_node = {replica.node: replica for replica in candidates}
    if len(one_by_node) < 2 or prompt.tokens < _MIN_TOKENS_TO_ASK:
        return {}
    if any(prompt.worth(_remembered_tokens(replica, prompt)) for replica in candidates):
        return {}
    counts = await asyncio.gather(*(replica.ask_cached(prompt.group, _ASK_SECONDS) for replica in one_by_node.values()))
    return dict(zip(one_by_node, counts, strict=True))


def choose(replicas: Sequence[ReplicaConnection], prompt: RoutedPrompt, by_node: dict[str, int]) -> ReplicaConnection:
    """Picks a replica, given what `ask_nodes` has found, and remembers that it has the prompt."""

    def cached_tokens(replica: ReplicaConnection) -> int:
        return prompt.worth(max(_remembered_tokens(replica, prompt), by_node.get(replica.node, 0)))

    chosen = min(_not_too_busy(replicas), key=lambda replica: (-cached_tokens(replica), replica.load))
    chosen.remember_blocks(prompt.block_hashes)
    return chosen


def _not_too_busy(replicas: Sequence[ReplicaConnection]) -> list[ReplicaConnection]:
    least_load = min(replica.load for replica in replicas)
    return [replica for replica in replicas if replica.load <= least_load + _MAX_EXTRA_LOAD]


def _remembered_tokens(replica: ReplicaConnection, prompt: RoutedPrompt) -> int:
    return _BLOCK_TOKENS * replica.cached_blocks(prompt.block_hashes)
