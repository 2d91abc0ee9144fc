"""Puts the streamed pieces of a request's outputs together."""

from collections import defaultdict
from dataclasses import dataclass, field

from quantmesh_protos.v1.inference_pb2 import Completion


@dataclass
class _PartialOutput:
    # Merging messages appends their repeated fields but replaces their strings, so the strings are kept apart.
    merged: Completion = field(default_factory=Completion)
    texts: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)

    def finish(self) -> Completion:
        completion = self.merged
        completion.text = "".join(self.texts)
        completion.reasoning_content = "".join(self.reasoning)
        call_parts = list(completion.tool_calls)
        # Only the first part of a call has its id.
        calls = [part for part in call_parts if part.id]
        for call in calls:
            call.arguments = "".join(part.arguments for part in call_parts if part.index == call.index)
        completion.ClearField("tool_calls")
        completion.tool_calls.extend(calls)
        return completion


class Joiner:
    def __init__(self) -> None:
        self._outputs: dict[int, _PartialOutput] = defaultdict(_PartialOutput)

    def add(self, piece: Completion) -> None:
        output = self._outputs[piece.index]
        output.merged.MergeFrom(piece)
        output.texts.append(piece.text)
        output.reasoning.append(piece.reasoning_content)

    def finish(self) -> list[Completion]:
        """Gives the whole outputs, in the order of their indexes."""
        return [self._outputs[index].finish() for index in sorted(self._outputs)]
