"""Measures how well a model predicts a text, and how far it is from a reference model, for `quantmesh eval`."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from quantmesh import local
from quantmesh_protos.documents import read_text_file
from quantmesh_protos.errors import InvalidArgumentError
from quantmesh_protos.options import ModelOptions, StoreOptions

# Only this many rows of logits are held in float64 at a time.
_ROWS = 32
# The reference takes these options from the model, and none that would change its weights.
_SHARED_OPTIONS = {"tokenizer", "threads", "device", "trust_remote_code", "max_model_len"}


def evaluate(
    options: ModelOptions, against: str | None, file: Path, window: int, store: str | None
) -> dict[str, float]:
    """Measures how well a model predicts a file.

    The text is cut into windows, each read from an empty context. All but a window's first token are scored.
    """
    text = read_text_file(file)
    store_options = StoreOptions(store=store, prefix_cache_max_bytes=0)
    models = [local.load(options, store_options)]
    if against is not None:
        # The reference runs as it is stored, and as exactly as the kernels can.
        shared = options.model_dump(include=_SHARED_OPTIONS)
        models.append(local.load(ModelOptions(model=against, activations="float", **shared), store_options))
    encoder = models[0].text.encoder
    tokens = encoder.encode(text, add_special_tokens=False)
    if models[-1].text.encoder.encode(text, add_special_tokens=False) != tokens:
        raise InvalidArgumentError(
            f"{options.model} and {against} tokenize the text differently, so they cannot be compared"
        )

    count = 0
    losses = np.zeros(len(models))
    divergence = 0.0
    agreed = 0
    for targets, logprobs in _predict(models, tokens, window):
        measured = logprobs[0]
        reference = logprobs[-1]
        count += len(targets)
        losses -= logprobs[:, np.arange(len(targets)), targets].sum(axis=1)
        divergence += float((np.exp(reference) * (reference - measured)).sum())
        agreed += int((measured.argmax(axis=1) == reference.argmax(axis=1)).sum())
    if not count:
        raise InvalidArgumentError(f"{file} is too short: it needs at least two tokens")
    if not np.isfinite(losses).all():
        raise InvalidArgumentError("the logits are not finite; if the model overflows float16, try --dtype bfloat16")
    results = {"tokens": count, "perplexity": math.exp(losses[0] / count)}
    if against is not None:
        results |= {
            "reference_perplexity": math.exp(losses[1] / count),
            "kl": divergence / count,
            "top1_agreement": agreed / count,
        }
    return results


def _predict(
    models: Sequence[local.LocalModel], tokens: Sequence[int], window: int
) -> Iterator[tuple[list[int], NDArray[np.float64]]]:
    """Yields a few tokens at a time, with the `[models, tokens, vocabulary]` log-probabilities that predict them."""
    bos = models[0].text.encoder.bos
    window = min(window, *(model.engine.max_model_len for model in models))
    # One model's vocabulary may be padded.
    vocabulary = min(model.engine.vocab_size for model in models)
    stride = window - len(bos)
    for start in range(0, len(tokens), stride):
        piece = [*bos, *tokens[start : start + stride]]
        logits = [model.engine.capabilities.require_logits()(piece, "")[:-1, :vocabulary] for model in models]
        for row in range(0, len(piece) - 1, _ROWS):
            targets = piece[row + 1 : row + 1 + _ROWS]
            yield targets, np.stack([_log_softmax(model_logits[row : row + _ROWS]) for model_logits in logits])


def _log_softmax(logits: NDArray[np.float32]) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True)))
