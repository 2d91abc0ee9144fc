"""Loads the draft model that a model's options name, as an entry of its own."""

import contextlib

from tokenizers import Tokenizer

from quantmesh_loader import pipeline
from quantmesh_loader.entries.store import Store
from quantmesh_loader.progress import Report
from quantmesh_protos.entry import Entry
from quantmesh_protos.errors import InvalidArgumentError, NotFoundError, invalid
from quantmesh_protos.options import ModelOptions
from quantmesh_protos.speculation import OPTION
from quantmesh_protos.v1.model_pb2 import TextSpec

_MOST_DIFFERENCES = 0.01  # of the tokens: relatives often name their reserved ones differently


def ensure_draft(options: ModelOptions, text: TextSpec, store: Store, report: Report) -> Entry:
    """Gives the draft model's entry. `text` is that of the model that it drafts for."""
    config = options.speculation
    assert config.model
    own = ModelOptions(model=config.model, quantization=config.quantization, device=options.device)
    try:
        entry, _ = pipeline.ensure_entry(own, store, report)
    except (InvalidArgumentError, NotFoundError) as error:
        raise invalid(OPTION, str(error)) from None
    with contextlib.ExitStack() as on_failure:
        _check_vocabulary(own.model, on_failure.enter_context(entry).manifest.text, text)
        on_failure.pop_all()
    return entry


def _check_vocabulary(name: str, draft: TextSpec, model: TextSpec) -> None:
    if not draft.tokenizer_json or not model.tokenizer_json or draft.tokenizer_json == model.tokenizer_json:
        return
    theirs, ours = (Tokenizer.from_str(each.tokenizer_json).get_vocab() for each in (draft, model))
    differing = len(ours.items() - theirs.items())
    if differing > _MOST_DIFFERENCES * len(ours):
        raise invalid(
            OPTION, f"{name} lacks {differing:,} of the model's {len(ours):,} tokens; a draft needs the same vocabulary"
        )
