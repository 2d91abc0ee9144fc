"""Writes the assistant's text in front of its calls, for a template that would drop it or put it after the results.

The template gets the calls without the text, and with a label in the name of the first. In the prompt, that label shows
where the text belongs. The text then stands where the model wrote it, in the same turn as the calls.
"""

import re
import secrets

from quantmesh_gateway.text.conversation import Json


class CallTexts:
    """Holds the texts of one conversation while it is rendered. `lead` is `TurnRules.call_lead`."""

    def __init__(self, lead: str) -> None:
        self._lead = lead
        # The label is random, so that no message can spell it.
        self._label = secrets.token_hex(8)
        self._texts: list[str] = []

    def take_out(self, message: Json) -> None:
        """Replaces the text of a message with calls by a label in its first call's name."""
        if not (self._lead and message["content"] and "tool_calls" in message):
            return
        first, *others = message["tool_calls"]
        name = f"{self._label}{len(self._texts)}_{first['function']['name']}"
        message["tool_calls"] = [first | {"function": first["function"] | {"name": name}}, *others]
        self._texts.append(message["content"])
        message["content"] = ""

    def put_back(self, prompt: str) -> str | None:
        """Replaces the labels by the texts. Gives None if the template wrote a call unlike it did in the probe."""
        if not self._texts:
            return prompt
        unplaced = dict(enumerate(self._texts))

        def replace(found: re.Match[str]) -> str:
            lead, index = found.groups()
            if not lead:
                # A template may repeat the name, and so the label, in the call's result.
                return ""
            return unplaced.pop(int(index), "") + lead

        filled = re.sub(rf"({re.escape(self._lead)})?{self._label}(\d+)_", replace, prompt)
        return None if unplaced else filled
