"""Finds out whether a template takes a message's content as a string or as a list of parts."""

from dataclasses import dataclass

from quantmesh_gateway.text.conversation import Json
from quantmesh_gateway.text.prompts.traits import Render

_TEXT = "probequestion"
_TEXT_PART = {"type": "text", "text": _TEXT}


@dataclass(frozen=True)
class ContentForms:
    # It shows nothing of a string, as SmolVLM's template does.
    needs_parts: bool
    # It writes the family's placeholder for an image's part in a user's message.
    takes_images: bool

    def fit(self, messages: list[Json]) -> list[Json]:
        if not self.needs_parts:
            return messages
        return [
            message | {"content": [{"type": "text", "text": message["content"]}]}
            if isinstance(message.get("content"), str)
            else message
            for message in messages
        ]


def probe_forms(render: Render, image_placeholder: str | None) -> ContentForms:
    def shown(content: object) -> str:
        return render([{"role": "user", "content": content}], {})

    with_image = shown([{"type": "image"}, _TEXT_PART]) if image_placeholder else ""
    return ContentForms(
        needs_parts=_TEXT not in shown(_TEXT) and _TEXT in shown([_TEXT_PART]),
        takes_images=_TEXT in with_image and with_image.count(image_placeholder or "") == 1,
    )
