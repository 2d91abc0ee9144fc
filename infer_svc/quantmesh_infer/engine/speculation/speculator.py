"""Adds drafts to a planned step: it grows a tree of guesses for each request, and then decides how much of it pays."""

import time
from collections.abc import Mapping, Sequence

from quantmesh_infer.engine.model_runner import ModelRunner
from quantmesh_infer.engine.request import Chunk, Request
from quantmesh_infer.engine.sampling.logits_processor import LogitsProcessor, Row
from quantmesh_infer.engine.scheduler import Scheduler
from quantmesh_infer.engine.speculation import tree
from quantmesh_infer.engine.speculation.assistant import Assistant
from quantmesh_infer.engine.speculation.draft_model import DraftModel
from quantmesh_infer.engine.speculation.drafter import Drafter, Guess, Path
from quantmesh_infer.engine.speculation.forced import ForcedDrafter
from quantmesh_infer.engine.speculation.ngram import NgramDrafter
from quantmesh_infer.engine.speculation.planning import CPU_EXPONENTS, GPU_EXPONENTS, StepCost, choose_sizes
from quantmesh_infer.engine.speculation.prediction_head import PredictionHead
from quantmesh_infer.engine.speculation.sampled import Predictor, SampledDrafter
from quantmesh_infer.engine.speculation.table import TableDrafter
from quantmesh_kernels.ops import Floats
from quantmesh_protos.entry import has_head
from quantmesh_protos.speculation import MAX_DRAFT_TOKENS, SpeculativeConfig

# With more requests than this, a step's time is all arithmetic, and no draft pays.
_MAX_REQUESTS = 32
# Some accepted tokens are computed again in the next step. With more known tokens than this, a request gets no draft.
_MAX_RERUN_TOKENS = 8
# The table's guesses are seldom likelier than this. Where a row costs more, filling the table would only take time.
_MAX_TABLE_PRICE = 0.4
# A guess this likely leaves a cheaper model nothing to add.
_SURE_CHANCE = 0.85
# A run of the cheaper model must promise this many times the tokens that its time would give in the model itself.
_GUESS_MARGIN = 1.2
_STALL_LEARNING_RATE = 0.05


class Speculator:
    """Drafts for the requests of one engine. `processors` is the engine's own mapping, which it keeps up to date."""

    def __init__(
        self,
        config: SpeculativeConfig,
        runner: ModelRunner,
        scheduler: Scheduler,
        processors: Mapping[Request, LogitsProcessor],
        draft_runner: ModelRunner | None,
    ) -> None:
        self.draft_tokens = 0
        self.accepted_tokens = 0
        self._scheduler = scheduler
        self._processors = processors
        self._step_tokens = runner.step_tokens
        self._max_size = config.num_speculative_tokens or MAX_DRAFT_TOKENS
        # A user who names a method and a length gets chains of that length, whether or not they pay.
        self._has_fixed_length = config.method != "auto" and bool(config.num_speculative_tokens)
        self._cost = StepCost(GPU_EXPONENTS if runner.is_async else CPU_EXPONENTS)
        # A GPU waits for this long while the host works on a step, unless the step is launched ahead.
        self._stall_seconds = 0.0

        self._drafters: list[Drafter] = [ForcedDrafter()]
        if config.method in ("auto", "ngram"):
            self._drafters.append(NgramDrafter())
        self._table = TableDrafter(scheduler.cache.reuses_prefixes) if config.method == "auto" else None
        self._head = _open_head(runner, scheduler)
        # A head that reads the prompt runs after every step, and so before the next one can be launched.
        self.head_follows_steps = self._head is not None and self._head.reads_prompt
        predictor: Predictor | None = DraftModel(draft_runner, runner.max_model_len) if draft_runner else self._head
        self._sampled = SampledDrafter(predictor, runner.vocab_size) if predictor else None
        # A recurrent state and such a head each follow one path.
        follows_one_path = scheduler.cache.states or self.head_follows_steps or self._has_fixed_length
        self._may_branch = runner.runs_trees and not follows_one_path

        # These describe the running steps: all the guesses after each path, and the best ones of the cheaper model.
        self._guesses: dict[tuple[Request, Path], list[Guess]] = {}
        self._sampled_tokens: dict[tuple[Request, Path], int] = {}
        self._uses_table = False
        self._drafting_seconds = 0.0

    def add_drafts(self, chunks: list[Chunk]) -> list[Chunk]:
        """Gives the chunks with their drafts, for which it has reserved the pages."""
        start_time = time.perf_counter()
        extended = list(chunks)
        for index, nodes in enumerate(self._plan(chunks, self._stall_seconds, self._sampled)):
            chunk = chunks[index]
            sequence = self._scheduler.running[chunk.request]
            if nodes and (count := self._scheduler.cache.reserve_draft(sequence, chunk.stop, len(nodes))):
                extended[index] = chunk.with_draft(tree.as_draft(nodes[:count]))
        self._drafting_seconds = time.perf_counter() - start_time
        return extended

    def wants_to_draft(self, chunks: list[Chunk]) -> bool:
        """Tells whether the step after this running one should wait for its tokens, so that it can have drafts.

        It judges by the drafts that this one could have had. They must pay for the wait before them and after them.
        """
        stall_seconds = 2 * self._stall_seconds
        if self.head_follows_steps or any(self._plan(chunks, stall_seconds, None)):
            return True
        if not self._sampled or not self._may_draft(chunks):
            return False
        offers = [[self._sampled.expected_chance(chunk.request)] for chunk in chunks]
        stall_seconds += len(chunks) * self._sampled.seconds_per_guess
        return self._has_fixed_length or any(choose_sizes(offers, len(chunks), self._cost, stall=stall_seconds))

    def observe_outputs(self, chunks: Sequence[Chunk], outputs: Mapping[str, Floats]) -> None:
        """Takes the named outputs of a step that has been sampled from, with all its chunks, even ended ones."""
        if self._head:
            self._head.observe(chunks, outputs["hidden"])

    def observe(self, chunks: Sequence[Chunk], rows: Sequence[Sequence[Row]], seconds: float) -> None:
        """Learns from a step that has been sampled from, and not yet committed. Each chunk has its `rows`."""
        if all(chunk.known_tokens <= _MAX_RERUN_TOKENS for chunk in chunks):
            tokens = sum(chunk.known_tokens + len(chunk.draft.tokens) for chunk in chunks)
            self._cost.record(len(chunks), tokens, seconds)
        for chunk, chunk_rows in zip(chunks, rows, strict=True):
            sampled = chunk.request.tokens[chunk.stop :] if (chunk.request, ()) in self._guesses else []
            if not sampled:
                continue
            self._score_guesses(chunk.request, sampled)
            self.draft_tokens += len(chunk.draft.tokens)
            self.accepted_tokens += len(sampled) - 1
            if self._table and self._uses_table:
                self._table.learn(chunk, chunk_rows)
        self._drop_guesses({chunk.request for chunk in chunks})

    def note_host_time(self, seconds: float) -> None:
        """Learns how long the host has worked on a GPU's step. One slow step, such as a capture, counts little."""
        seconds = max(0.0, seconds - self._drafting_seconds)
        self._drafting_seconds = 0.0
        if seconds < self._stall_seconds / 2 or not self._stall_seconds:
            self._stall_seconds = seconds
        capped = min(seconds, 2 * self._stall_seconds)
        self._stall_seconds += _STALL_LEARNING_RATE * (capped - self._stall_seconds)

    def forget(self, request: Request) -> None:
        self._drop_guesses({request})
        for drafter in filter(None, [*self._drafters, self._sampled]):
            drafter.forget(request)

    def _drop_guesses(self, requests: set[Request]) -> None:
        """In a pipeline, the guesses of other requests still wait for their steps."""
        self._guesses = {key: guesses for key, guesses in self._guesses.items() if key[0] not in requests}
        self._sampled_tokens = {key: token for key, token in self._sampled_tokens.items() if key[0] not in requests}

    def _may_draft(self, chunks: list[Chunk]) -> bool:
        """A step that computes a prompt gets no drafts."""
        is_small = len(chunks) <= _MAX_REQUESTS or self._has_fixed_length
        return bool(chunks) and is_small and all(map(_is_decoding, chunks))

    def _plan(self, chunks: list[Chunk], stall_seconds: float, sampled: SampledDrafter | None) -> list[list[tree.Node]]:
        """Gives each chunk's guesses that pay."""
        if not self._may_draft(chunks):
            return []
        start_time = time.perf_counter()
        tokens = sum(chunk.known_tokens for chunk in chunks)
        max_size = min(self._max_size, max(0, self._step_tokens - tokens) // len(chunks))
        if self._has_fixed_length:
            return [self._grow(chunk, [0.0] * max_size, sampled, 0.0) for chunk in chunks]

        # A row's price is the chance from which it pays. Half of that is enough for a guess to be considered, since
        # the cost may grow more slowly further on.
        prices = [len(chunks) * growth for growth in self._cost.growths(tokens, max_size)]
        self._uses_table = bool(prices) and prices[0] < _MAX_TABLE_PRICE
        guess_price = len(chunks) * sampled.seconds_per_guess / self._cost.seconds(tokens) if sampled else 0.0
        min_chances = [price / 2 for price in prices]
        trees = [self._grow(chunk, min_chances, sampled, guess_price) for chunk in chunks]
        offers = [[node.chance for node in nodes] for nodes in trees]
        overhead_seconds = time.perf_counter() - start_time
        sizes = choose_sizes(offers, tokens, self._cost, overhead_seconds, stall_seconds)
        return [nodes[:size] for nodes, size in zip(trees, sizes, strict=True)]

    def _grow(
        self, chunk: Chunk, min_chances: list[float], sampled: SampledDrafter | None, guess_price: float
    ) -> list[tree.Node]:
        """Grows a request's tree. The cheaper model runs where it should gain more tokens than `guess_price`."""
        request = chunk.request
        if chunk.known_tokens > _MAX_RERUN_TOKENS:
            return []
        processor = self._processors[request]
        drafters = [*self._drafters, self._table] if self._table and self._uses_table else self._drafters
        if sampled:
            sampled.begin_tree(request)

        def expand(node: tree.Node) -> dict[int, float]:
            proposals = [drafter.guess(request, processor, node.path) for drafter in drafters]
            is_sure = any(guesses and guesses[0].chance >= _SURE_CHANCE for guesses in proposals)
            if sampled and not is_sure:
                gain = node.chance * sampled.expected_chance(request) - 2 * min_chances[len(node.path)]
                if gain > _GUESS_MARGIN * guess_price and (guesses := sampled.guess(request, processor, node.path)):
                    self._sampled_tokens[request, node.path] = guesses[0].token
                    proposals.append(guesses)
            self._guesses[request, node.path] = [guess for guesses in proposals for guess in guesses]
            return tree.combine(proposals)

        max_size = max(0, self._scheduler.max_draft_length(request))
        return tree.grow(expand, min_chances[:max_size], self._may_branch)

    def _score_guesses(self, request: Request, sampled: Sequence[int]) -> None:
        """Tells the rates of all guesses along the sampled tokens whether they were right."""
        for length, token in enumerate(sampled):
            key = (request, tuple(sampled[:length]))
            for guess in self._guesses.get(key, ()):
                if guess.rate:
                    guess.rate.record(guess.token == token)
            if self._sampled and key in self._sampled_tokens:
                self._sampled.record(request, self._sampled_tokens[key] == token)


def _open_head(runner: ModelRunner, scheduler: Scheduler) -> PredictionHead | Assistant | None:
    """The loader has put a head in the model's entry only if the options want it."""
    spec = runner.shard.manifest.spec
    if spec.HasField("assistant"):
        return Assistant(runner, scheduler)
    return PredictionHead(runner, scheduler) if has_head(spec) else None


def _is_decoding(chunk: Chunk) -> bool:
    """Tells whether a chunk ends in a sampled token, after no more tokens than a draft leaves to run again."""
    request = chunk.request
    is_short = chunk.known_tokens <= 1 + MAX_DRAFT_TOKENS
    return is_short and not request.quarantined and chunk.logit_positions == [len(request.tokens) - 1]
