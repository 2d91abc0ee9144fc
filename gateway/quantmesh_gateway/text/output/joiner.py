"""Puts the pieces of a request's outputs together."""

from quantmesh_protos.v1.inference_pb2 import Completion


class Joiner:
    def __init__(self) -> None:
        self._wholes: dict[int, tuple[Completion, list[str], list[str]]] = {}

    def add(self, piece: Completion) -> None:
        whole, texts, thoughts = self._wholes.setdefault(piece.index, (Completion(), [], []))
        whole.MergeFrom(piece)
        texts.append(piece.text)
        thoughts.append(piece.reasoning_content)

    def finish(self) -> list[Completion]:
        """Gives the whole outputs, by index."""
        for whole, texts, thoughts in self._wholes.values():
            whole.text, whole.reasoning_content, parts = "".join(texts), "".join(thoughts), list(whole.tool_calls)
            calls = [part for part in parts if part.id]
            for call in calls:
                call.arguments = "".join(part.arguments for part in parts if part.index == call.index)
            whole.ClearField("tool_calls")
            whole.tool_calls.extend(calls)
        return [self._wholes[index][0] for index in sorted(self._wholes)]
