"""Applies an adapter's chat template, special tokens and rules for images to the `TextSpec` of its base model."""

from quantmesh_protos.v1.model_pb2 import TextSpec


def with_adapter_text(base: TextSpec, changes: TextSpec) -> TextSpec:
    """Returns the `TextSpec` for requests to an adapter. `changes` is the `text` of its `LoadedAdapter`."""
    text = TextSpec()
    text.CopyFrom(base)
    if changes.chat_template:
        text.chat_template = changes.chat_template
    if changes.chat_template or changes.tool_template:
        text.tool_template = changes.tool_template
    if changes.HasField("images"):
        text.images.CopyFrom(changes.images)
    text.special_tokens.update(changes.special_tokens)
    text.end_token_ids[:] = sorted({*base.end_token_ids, *changes.end_token_ids})
    return text
