"""Describes a model without loading it, for `quantmesh inspect`.

The loader describes the weights. The sizes of the caches come from the engine, and the chat formats from the gateway.
"""

from pathlib import Path
from typing import Any

from quantmesh.plan_file import plan_as_yaml
from quantmesh.progress import LoadProgress
from quantmesh_gateway.text.prompts.encoder import PromptEncoder
from quantmesh_infer.engine.backends import machine
from quantmesh_infer.engine.cache import sizing
from quantmesh_infer.model.decoder import declare_states
from quantmesh_loader import inspection, writing
from quantmesh_loader.entries.store import Store
from quantmesh_loader.progress import HUB_WAIT
from quantmesh_protos.options import ModelOptions


def inspect(options: ModelOptions, plan_file: Path | None, store: str | None, node_bytes: int | None) -> dict[str, Any]:
    """Returns what `inspect --json` prints. The plan of `--quantization auto` is also written to `plan_file`."""
    if plan_file:
        writing.check_new_file(plan_file)
    with LoadProgress() as show:

        def report(stage: str, done: int, total: int) -> None:
            if options.is_auto or stage == HUB_WAIT:
                show(stage, done, total)

        found, spec, text = inspection.inspect(options, report, node_bytes)
    if plan_file:
        with writing.new_file(plan_file) as partial:
            partial.write_text(plan_as_yaml(found["plan"]), "utf-8")

    context = sizing.context_length(spec, options)
    dtype = sizing.cache_dtype(found["dtype"], options)
    found |= {
        "context": context,
        "instruction_set": machine.instruction_set(),
        "kv_bytes_per_token": sizing.token_bytes(spec, dtype),
        "kv_bytes_per_context": sizing.context_bytes(spec, dtype, context),
        "state_bytes_per_sequence": sizing.slot_bytes(declare_states(spec)),
        "residence": Store(store).residence(found["memory_bytes"], spec),
        "chat": None,
    }
    if text and text.chat_template:
        template = PromptEncoder(text).chat_template
        found["notices"] += template.notices()
        found["chat"] = template.describe()
    return found
