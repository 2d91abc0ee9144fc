"""Turns one output's tokens into its content, its reasoning and its tool calls."""

from collections.abc import Sequence

from quantmesh_gateway.text.output.detokenizer import Detokenizer
from quantmesh_gateway.text.output.stops import StopFilter, StopStrings
from quantmesh_gateway.text.prompts.encoder import Prompt, PromptEncoder
from quantmesh_gateway.text.replies.parser import Parts, ReplyParser
from quantmesh_protos.sampling import SamplingParams
from quantmesh_protos.v1.inference_pb2 import Completion


class ReplyText:
    """Stop strings count in the content alone, so that they never cut a thought or a call."""

    def __init__(
        self,
        encoder: PromptEncoder,
        prompt: Prompt,
        params: SamplingParams,
        stops: StopStrings,
        parser: ReplyParser | None,
    ) -> None:
        self._params = params
        self._stops = stops
        self._parser = parser
        self._detokenizer = Detokenizer(encoder.tokenizer, prompt.token_ids, params.skip_special_tokens)
        self._filter = StopFilter(stops.strings)
        speller = prompt.reply.speller
        self._stand_ins = stops.stand_ins | (speller.stand_ins if parser else {})
        # What a tag reads as where it is only a part of the text.
        self._spellings = {
            ord(speller.stand_ins[token]): stops.stand_ins.get(token, "")
            if token in encoder.special_tokens and params.skip_special_tokens
            else spelling
            for spelling, token in speller.tokens.items()
        }
        self._count = 0

    @property
    def in_character(self) -> bool:
        """Whether the last token ended inside a character."""
        return self._detokenizer.in_character

    def write(self, piece: Completion, token_ids: Sequence[int]) -> None:
        """Adds the text of some tokens to a piece, which has the engine's finish reason."""
        ended = piece.finish_reason
        self._count = self._count + len(token_ids)
        hidden = ended == "stop" and not self._params.include_stop_str_in_output
        text = "".join(self._spell(token, hidden) for token in token_ids) + (self._detokenizer.flush() if ended else "")
        parts = self._parser.push(text, bool(ended)) if self._parser else Parts(content=text)
        if self._parser and self._parser.calls and ended == "stop":
            piece.finish_reason = "tool_calls"
        text = self._filter.push(parts.content.translate(self._spellings), self._count > self._params.min_tokens)
        if self._filter.stopped:
            piece.finish_reason = "stop"
            piece.stop_string = self._stops.spell(self._filter.match)
            text += piece.stop_string if self._params.include_stop_str_in_output else ""
        else:
            text += self._filter.flush() if ended or parts.calls else ""
            piece.tool_calls.extend(parts.calls)
        piece.text += self._stops.hide(text)
        piece.reasoning_content += self._stops.hide(parts.reasoning.translate(self._spellings))

    def _spell(self, token_id: int, hidden: bool) -> str:
        if token_id in self._stand_ins and not (hidden and token_id not in self._stops.stand_ins):
            return self._detokenizer.flush() + self._stand_ins[token_id]
        return "" if hidden else self._detokenizer.push(token_id)
