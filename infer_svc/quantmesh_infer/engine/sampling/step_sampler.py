"""Turns a step's rows of logits into each request's outputs, whether the host or the device samples them.

Sampling follows a draft from row to row, for as long as the result was guessed. The noise depends only on the seed and
the position, so no guess can change the text, and a grammar needs no rollback.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from quantmesh_infer.engine.draft import ROOT
from quantmesh_infer.engine.request import Chunk, Request
from quantmesh_infer.engine.sampling.logits_processor import LogitsProcessor, Row
from quantmesh_kernels.draws import Draw
from quantmesh_protos.errors import QuantmeshError
from quantmesh_protos.failures import failed
from quantmesh_protos.v1.worker_pb2 import Output

# NumPy releases the GIL over a row of logits, so threads can share a step's rows. With fewer logits than this in a
# step, handing the rows out costs more than it saves.
_MIN_PARALLEL_LOGITS = 1 << 19
_MAX_THREADS = 8


class StepSampler:
    """Samples for the requests in `processors`. One that is no longer there has ended, and its rows are dropped."""

    def __init__(self, vocab_size: int, threads: int) -> None:
        self.processors: dict[Request, LogitsProcessor] = {}
        self._vocab_size = vocab_size
        self._pool = ThreadPoolExecutor(min(threads, _MAX_THREADS))
        self._progressed = False

    def take_progress(self) -> bool:
        """Tells whether a row has been sampled since the last call. Any thread may call it."""
        if not self._progressed:
            return False
        self._progressed = False
        return True

    def draws(self, chunks: Sequence[Chunk]) -> list[Draw]:
        """Describes what a device is to do with each of a step's rows of logits."""
        draws = []
        for request, _, _, positions, draft in chunks:
            processor = self.processors.get(request)
            if processor is None:
                draws += [Draw()] * len(positions)
                continue
            last = len(request.tokens) - 1
            draws += [processor.prompt_draw(request.tokens[position + 1]) for position in positions if position < last]
            if positions and positions[-1] >= last:
                draws += processor.draws(draft.tokens)
        return draws

    def rows_by_chunk(self, chunks: Sequence[Chunk], rows: Sequence[Row]) -> list[Sequence[Row]]:
        """Gives the rows of each chunk whose request has not ended."""
        rows_by_chunk = []
        start = 0
        for chunk in chunks:
            stop = start + len(chunk.logit_positions)
            if chunk.request in self.processors:
                rows_by_chunk.append(rows[start:stop])
            start = stop
        return rows_by_chunk

    def sample(self, chunks: Sequence[Chunk], rows: Sequence[Sequence[Row]], use_threads: bool) -> list[list[Output]]:
        """Gives each chunk's outputs from its rows, and appends their tokens to the requests."""
        if use_threads and len(chunks) * self._vocab_size >= _MIN_PARALLEL_LOGITS:
            return list(self._pool.map(self._sample_chunk, chunks, rows))
        return list(map(self._sample_chunk, chunks, rows))

    def _sample_chunk(self, chunk: Chunk, rows: Sequence[Row]) -> list[Output]:
        """Scores a chunk's prompt tokens, and samples what follows it, for as long as its draft has guessed that."""
        request = chunk.request
        processor = self.processors[request]
        prompt_positions = [position for position in chunk.logit_positions if position < len(request.tokens) - 1]
        outputs: list[Output] = []
        try:
            for position, row in zip(prompt_positions, rows, strict=False):
                self._progressed = True
                processor.score_prompt(row, request.tokens[position + 1])
            # The row of the last known token comes before those of the guesses.
            later_rows = rows[len(prompt_positions) :]
            guess = ROOT if later_rows else None
            while guess is not None:
                self._progressed = True
                output = _accept(request, processor.choose(later_rows[guess - ROOT]))
                outputs.append(output)
                guess = None if output.finish_reason else chunk.draft.child(guess, output.token_id)
        except QuantmeshError as error:
            outputs.append(failed(error))
        return outputs


def _accept(request: Request, output: Output) -> Output:
    """Adds a sampled token to its request, and completes its output."""
    request.append(output.token_id)
    request.quarantined = False
    if request.cached_tokens:
        # Only the first output reports the cached tokens.
        output.cached_tokens = request.cached_tokens
        request.cached_tokens = 0
    if not output.finish_reason and len(request.tokens) == request.max_length:
        output.finish_reason = "length"
    return output
