"""Turns one output's tokens into its content, its reasoning and its tool calls."""

from collections.abc import Sequence

from quantmesh_gateway.text.output.detokenizer import Detokenizer
from quantmesh_gateway.text.output.stops import StopFilter, StopStrings
from quantmesh_gateway.text.prompts.encoder import Prompt, PromptEncoder
from quantmesh_gateway.text.replies.parser import ReplyDelta, ReplyParser
from quantmesh_protos.sampling import SamplingParams
from quantmesh_protos.v1.inference_pb2 import Completion


class ReplyText:
    """Passes tokens through the detokenizer, the reply parser and the stop filter.

    Stop strings count in the content alone, so that they never cut a thought or a call.
    """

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
        self._stop_filter = StopFilter(stops.strings)
        self._token_count = 0

        compiler = prompt.reply.compiler
        self._placeholders = stops.placeholders | (compiler.placeholders if parser else {})
        # Where a tag turns out to be only a part of the text, its placeholder is replaced by this.
        self._tag_texts: dict[int, str] = {}
        for text, token_id in compiler.tokens.items():
            is_skipped = params.skip_special_tokens and token_id in encoder.special_tokens
            shown = stops.placeholders.get(token_id, "") if is_skipped else text
            self._tag_texts[ord(compiler.placeholders[token_id])] = shown

    @property
    def in_character(self) -> bool:
        """Whether the last token ended inside a character."""
        return self._detokenizer.in_character

    def write(self, piece: Completion, token_ids: Sequence[int]) -> None:
        """Adds the text of some tokens to a piece, which has the engine's finish reason and may get another."""
        has_ended = bool(piece.finish_reason)
        has_end_token = piece.finish_reason == "stop"
        self._token_count += len(token_ids)

        is_hidden = has_end_token and not self._params.include_stop_str_in_output
        text = "".join(self._token_text(token_id, is_hidden) for token_id in token_ids)
        if has_ended:
            text += self._detokenizer.flush()

        delta = self._parser.push(text, has_ended) if self._parser else ReplyDelta(content=text)
        if has_end_token and self._parser and self._parser.call_count:
            piece.finish_reason = "tool_calls"

        may_stop = self._token_count > self._params.min_tokens
        content = self._stop_filter.push(delta.content.translate(self._tag_texts), may_stop)
        if self._stop_filter.stopped:
            piece.finish_reason = "stop"
            piece.stop_string = self._stops.expand_placeholders(self._stop_filter.matched_stop)
            if self._params.include_stop_str_in_output:
                content += piece.stop_string
        else:
            if has_ended or delta.calls:
                content += self._stop_filter.flush()
            piece.tool_calls.extend(delta.calls)
        piece.text += self._stops.remove_placeholders(content)
        piece.reasoning_content += self._stops.remove_placeholders(delta.reasoning.translate(self._tag_texts))

    def _token_text(self, token_id: int, is_hidden: bool) -> str:
        """Gives a token's text or its placeholder. A hidden token shows only if a stop string spells it."""
        if is_hidden and token_id not in self._stops.placeholders:
            return ""
        if token_id in self._placeholders:
            return self._detokenizer.flush() + self._placeholders[token_id]
        return self._detokenizer.push(token_id)
