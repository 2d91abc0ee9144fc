"""Picks out of a step's hidden states those from which each request's new tokens were sampled."""

from collections.abc import Iterator, Sequence

from quantmesh_infer.engine.draft import ROOT
from quantmesh_infer.engine.request import Chunk
from quantmesh_kernels.ops import Floats


def sampled_states(chunks: Sequence[Chunk], hidden: Floats) -> Iterator[tuple[Chunk, Floats]]:
    """Yields each chunk that has sampled tokens, with a copy of the state before each of them.

    `hidden` has a row for each row of the step's logits. The first state is that at the chunk's last known token.
    """
    end_row = 0
    for chunk in chunks:
        end_row += len(chunk.logit_positions)
        guesses = len(chunk.draft.tokens)
        count = len(chunk.request.tokens) - chunk.stop
        if not 0 < count <= 1 + guesses or chunk.logit_positions[-1:] != [chunk.stop + guesses - 1]:
            continue
        root_row = end_row - guesses - 1
        path = [ROOT, *chunk.draft.accepted(chunk.request.tokens[chunk.stop :])]
        yield chunk, hidden[[root_row + guess - ROOT for guess in path]]
