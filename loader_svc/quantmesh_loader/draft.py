"""Loads the draft model that a model's options name, as an entry of its own."""

import contextlib

from tokenizers import Tokenizer

from quantmesh_loader import pipeline
from quantmesh_loader.entries.store import Store
from quantmesh_loader.load_options import options_of_draft
from quantmesh_loader.progress import Report
from quantmesh_protos.entry import Entry
from quantmesh_protos.errors import InvalidArgumentError, NotFoundError, invalid
from quantmesh_protos.options import ModelOptions
from quantmesh_protos.speculation import OPTION
from quantmesh_protos.v1.model_pb2 import TextSpec

# A draft model may lack this share of the tokens, since related models often name their reserved ones differently.
_MAX_MISSING_SHARE = 0.01


def ensure_draft(options: ModelOptions, text: TextSpec, store: Store, report: Report) -> Entry:
    """Returns the draft model's entry. `text` is that of the target model."""
    draft_options = options_of_draft(options)
    try:
        entry, _ = pipeline.ensure_entry(draft_options, store, report)
    except (InvalidArgumentError, NotFoundError) as error:
        raise invalid(OPTION, str(error)) from None
    with contextlib.ExitStack() as on_failure:
        on_failure.enter_context(entry)
        _check_vocabulary(draft_options.model, entry.manifest.text, text)
        on_failure.pop_all()
    return entry


def _check_vocabulary(name: str, draft: TextSpec, target: TextSpec) -> None:
    if not draft.tokenizer_json or not target.tokenizer_json or draft.tokenizer_json == target.tokenizer_json:
        return
    draft_vocabulary = Tokenizer.from_str(draft.tokenizer_json).get_vocab()
    target_vocabulary = Tokenizer.from_str(target.tokenizer_json).get_vocab()
    missing = len(target_vocabulary.items() - draft_vocabulary.items())
    if missing > _MAX_MISSING_SHARE * len(target_vocabulary):
        raise invalid(
            OPTION,
            f"{name} lacks {missing:,} of the model's {len(target_vocabulary):,} tokens; "
            "a draft needs the same vocabulary",
        )
