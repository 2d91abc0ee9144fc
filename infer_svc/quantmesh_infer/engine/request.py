"""A request as the native engine holds it, and its part of one step."""

import itertools
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from quantmesh_infer.engine.draft import Draft
from quantmesh_infer.engine.prompt_images import PlacedTile, PromptImages
from quantmesh_kernels.ops import PAGE, Floats


@dataclass(eq=False)
class Request:
    """One output, from its arrival to its last token."""

    id: Hashable
    # The prompt, and then the output so far.
    tokens: list[int]
    # The request ends when it has this many tokens, its prompt included.
    max_length: int
    # The prompt's positions whose logits are still needed for `prompt_logprobs`.
    unscored: range = range(0)
    # A quarantined request may have crashed a worker, so it shares no step until its next token.
    quarantined: bool = False
    # The outputs of one API request have the same group.
    group: Hashable = field(default_factory=object)
    # A lower priority is served sooner, and callers of one priority get equal shares.
    priority: int = 0
    caller: str = ""
    # This has the cause of each preemption since its last token.
    preemptions: list[str] = field(default_factory=list)
    # The prefix cache's key for each full block of `tokens`, and the salt of those hashes.
    block_hashes: list[bytes] = field(default_factory=list)
    salt: bytes = b""
    # The number of its adapter, or 0 for none.
    adapter: int = 0
    images: PromptImages = field(default_factory=PromptImages)
    # The vision tower's results for the tiles that its latest chunk reaches into.
    features: Mapping[PlacedTile, Mapping[str, Floats]] = field(default_factory=dict)
    # How many tokens the prefix cache had when the request first ran. It is None until then.
    cached_tokens: int | None = None
    # The cache itself had this many of its tokens when the rest began to be read from the store.
    length_before_restore: int = 0
    # How many of LongRoPE's switches the request had passed when its cache and its hashes were begun.
    switches_passed: int = 0
    # No other request of this process has had the same number.
    serial: int = field(default_factory=itertools.count().__next__)
    _owns_tokens: bool = False

    def append(self, token: int) -> None:
        """Adds a sampled token. Until the first, it shares its list with the other outputs of its prompt."""
        if not self._owns_tokens:
            self.tokens = list(self.tokens)
            self._owns_tokens = True
        self.tokens.append(token)

    @property
    def reusable_blocks(self) -> int:
        """The blocks that may come from the prefix cache: those before any token whose logits are needed."""
        first_needed = self.unscored[0] if self.unscored else len(self.tokens) - 1
        return first_needed // PAGE

    def unscored_before(self, stop: int) -> range:
        return range(self.unscored.start, min(self.unscored.stop, stop))


class Chunk(NamedTuple):
    """One request's part of a step: its known tokens from `start` to `stop`, and then any draft."""

    request: Request
    start: int
    stop: int
    # The positions whose logits the step must give. A tree's guesses are counted as if they were a chain.
    logit_positions: list[int]
    # Guesses at the tokens from `stop` on, which the step computes too.
    draft: Draft = Draft()

    @property
    def known_tokens(self) -> int:
        return self.stop - self.start

    def with_draft(self, draft: Draft) -> "Chunk":
        draft_positions = range(self.stop, self.stop + len(draft.tokens))
        return self._replace(logit_positions=[*self.logit_positions, *draft_positions], draft=draft)
