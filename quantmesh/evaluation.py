"""`quantmesh eval`: how well a model predicts a text, and how far it is from another."""

import math
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from quantmesh import local
from quantmesh_protos.errors import InvalidArgumentError
from quantmesh_protos.options import ModelOptions
from quantmesh_protos.runtime.text_files import read_text_file

_ROWS = 32  # of logits in float64 at a time


def evaluate(
    options: ModelOptions, against: str | None, file: Path, window: int, store: str | None
) -> dict[str, float]:
    """Measures how well a model predicts a file.

    The text is cut into windows, each read from an empty context. All but a window's first token are scored.
    """
    text = read_text_file(file)
    models = [local.load(options, store)]
    if against is not None:  # as it is stored, and as exactly as the kernels can
        shared = options.model_dump(include={"tokenizer", "threads", "device", "trust_remote_code", "max_model_len"})
        models.append(local.load(ModelOptions(model=against, activations="float", **shared), store))
    encoder = models[0].text.encoder
    tokens = encoder.encode(text, add_special_tokens=False)
    if models[-1].text.encoder.encode(text, add_special_tokens=False) != tokens:
        raise InvalidArgumentError(
            f"{options.model} and {against} tokenize the text differently, so they cannot be compared"
        )
    window = min(window, *(model.engine.max_model_len for model in models))
    vocabulary = min(model.engine.vocab_size for model in models)  # one may be padded

    count, losses, divergence, agreed = 0, np.zeros(len(models)), 0.0, 0
    for start in range(0, len(tokens), window - len(encoder.bos)):
        piece = [*encoder.bos, *tokens[start : start + window - len(encoder.bos)]]
        logits = [model.engine.capabilities.require_logits()(piece, "")[:-1, :vocabulary] for model in models]
        for row in range(0, len(piece) - 1, _ROWS):
            wanted = piece[row + 1 : row + 1 + _ROWS]
            logs = np.stack([_log_softmax(each[row : row + _ROWS]) for each in logits])
            count += len(wanted)
            losses -= logs[:, np.arange(len(wanted)), wanted].sum(axis=1)
            divergence += float((np.exp(logs[-1]) * (logs[-1] - logs[0])).sum())
            agreed += int((logs[0].argmax(axis=1) == logs[-1].argmax(axis=1)).sum())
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


def _log_softmax(logits: NDArray[np.float32]) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True)))
