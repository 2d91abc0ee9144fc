"""Generated tokens become text, with stop strings and offsets, however characters are split among them."""

import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers, processors

from quantmesh import QuantmeshError, SamplingParams
from quantmesh.outputs import collect
from quantmesh_gateway.api.openai.completion_replies import CompletionReply
from quantmesh_gateway.api.openai.replies import error_body
from quantmesh_gateway.api.openai.requests import CompletionRequest
from quantmesh_gateway.routing.router import Model
from quantmesh_gateway.text.generation import Generation, GenerationRequest, PreparedRequest, plan
from quantmesh_gateway.text.model_text import ModelText
from quantmesh_gateway.text.output import detokenizer
from quantmesh_gateway.text.output.joiner import Joiner
from quantmesh_gateway.text.output.stops import StopFilter
from quantmesh_gateway.text.prompts.encoder import Prompt, PromptEncoder
from quantmesh_protos import failures, sampling
from quantmesh_protos.v1.controller_pb2 import Route
from quantmesh_protos.v1.model_pb2 import TextSpec
from quantmesh_protos.v1.worker_pb2 import Output
from tests.support import fuzz, tiny


def byte_fallback_tokenizer():
    """Makes a tokenizer in the manner of Llama 2's."""
    pieces = ["<s>", "▁", "▁a", "a", "b", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer = Tokenizer(models.BPE({p: i for i, p in enumerate(pieces)}, [("▁", "a")], byte_fallback=True))
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer.to_str()


ENCODERS = {
    "byte level": PromptEncoder(TextSpec(tokenizer_json=tiny.tokenizer_json())),
    "byte fallback": PromptEncoder(TextSpec(tokenizer_json=byte_fallback_tokenizer())),
}


def stream(encoder, prompt, tokens, last="length", **params):
    generation = Generation(PreparedRequest(encoder, [Prompt(prompt)], SamplingParams(**params)))
    pieces = []
    for count, token in enumerate(tokens, 1):
        pieces.append(generation.advance(Output(token_id=token, finish_reason=last if count == len(tokens) else "")))
        if pieces[-1].finish_reason:
            break
    return pieces


def join(pieces):
    return collect(pieces, False).outputs[0]


def cuts(text):
    for chosen in itertools.product([False, True], repeat=len(text) - 1):
        edges = [0, *(at for at, cut in enumerate(chosen, 1) if cut), len(text)]
        yield [text[start:stop] for start, stop in itertools.pairwise(edges)]


@pytest.mark.parametrize(
    ("text", "stops", "expected", "stopped"),
    [
        ("abSTOPcd", ["STOP"], "ab", True),
        ("STSTOSTOP!", ["STOP"], "STSTO", True),
        ("aaaab", ["aab"], "aa", True),
        ("xabcde", ["abcd", "bc"], "xa", True),
        ("xabc", ["bc", "abc"], "x", True),
        ("abSTO", ["STOP"], "abSTO", False),
    ],
)
def test_a_stop_string_is_found_however_the_text_is_cut(text, stops, expected, stopped):
    for parts in cuts(text):
        stop = StopFilter(stops)
        sent = ""
        for part in parts:
            sent += stop.push(part)
            assert expected.startswith(sent)
            if stop.stopped:
                break
        assert (sent + stop.flush(), stop.stopped) == (expected, stopped)


def test_held_text_is_flushed_at_the_length_limit_and_at_an_end_token():
    encoder = ENCODERS["byte level"]
    pieces = stream(encoder, [5], encoder.encode("xST"), stop="STOP")
    assert [(piece.text, piece.finish_reason) for piece in pieces] == [("x", ""), ("", ""), ("ST", "length")]
    assert join(stream(encoder, [5], encoder.encode("xST?"), last="stop", stop="STOP")).text == "xST"


@pytest.mark.parametrize("name", ENCODERS)
@fuzz.examples(100)
@given(data=st.data())
def test_characters_split_across_tokens_arrive_whole(name, data):
    text = data.draw(st.text("ab 🙂é漢\n", min_size=1, max_size=12))
    start = data.draw(st.sampled_from(["a", "🙂", "b "]))
    encoder = ENCODERS[name]
    prompt = encoder.encode(start)
    whole = encoder.encode(start + text)
    if whole[: len(prompt)] == prompt:
        texts = [piece.text for piece in stream(encoder, prompt, whole[len(prompt) :])]
        assert "".join(texts) == text


def test_the_random_texts_catch_a_detokenizer_that_holds_nothing_back(monkeypatch):
    monkeypatch.setattr(detokenizer, "_UNFINISHED", "\0")
    fuzz.assert_finds(AssertionError, test_characters_split_across_tokens_arrive_whole, name="byte level")


@pytest.mark.parametrize("name", ENCODERS)
def test_output_that_ends_inside_a_character_keeps_what_came_before(name):
    encoder = ENCODERS[name]
    prompt = encoder.encode("b")
    whole = encoder.encode("b é🙂🙂")
    assert join(stream(encoder, prompt, whole[len(prompt) : -3])).text == " é🙂\ufffd"


def test_a_skipped_special_token_does_not_cost_the_next_word_its_space():
    assert join(stream(ENCODERS["byte fallback"], [4, 0], [2, 0, 2])).text == " a a"


@pytest.mark.parametrize("skip", [True, False])
def test_a_stop_string_may_spell_a_special_token(skip):
    encoder = ENCODERS["byte level"]
    shown = "" if skip else "<s>"

    def result(stop, text="a<s>b\n<s>c", **params):
        output = join(stream(encoder, [5], encoder.encode(text), stop=stop, skip_special_tokens=skip, **params))
        return output.text, output.finish_reason

    assert result("<s>") == ("a", "stop")
    assert result("<s>", include_stop_str_in_output=True) == ("a<s>", "stop")
    assert result("\n<s>c") == (f"a{shown}b", "stop")
    assert result("<s>", min_tokens=2) == (f"a{shown}b\n", "stop")
    assert result("<s>x") == (f"a{shown}b\n{shown}c", "length")
    assert result("s") == (("ab\nc", "length") if skip else ("a<", "stop"))
    spelled = [token for character in "a<s>b" for token in encoder.encode(character)]
    assert join(stream(encoder, [5], spelled, stop="<s>", skip_special_tokens=skip)).text == "a"


def scored_completion(name, prompt, output, **fields):
    """Gives the text, and each token with its offset, for a model that adds BOS and writes `output`."""
    tokenizer = Tokenizer.from_str(ENCODERS[name].spec.tokenizer_json)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    encoder = PromptEncoder(TextSpec(tokenizer_json=tokenizer.to_str()))
    request = CompletionRequest(prompt=prompt, logprobs=0, max_tokens=99, **fields)
    [generation] = plan(ModelText(encoder, 400, 400), request.generation_request())
    scores = [{"chosen": {"token_id": token}} for token in generation.prompt.token_ids[1:]]
    tokens = encoder.encode(output, False)
    pieces = []
    joiner = Joiner()
    while not (pieces and pieces[-1].finish_reason):
        token = tokens.pop(0)
        ending = "" if tokens else "length"
        step = Output(token_id=token, finish_reason=ending, logprobs={"chosen": {"token_id": token}})
        step.MergeFrom(Output(prompt_logprobs=scores))
        pieces.append(generation.advance(step))
        joiner.add(pieces[-1])
    model = Model(Route(vocab_size=1000, max_model_len=100), [], encoder)
    [whole] = CompletionReply(request, "", model).whole(joiner.finish())["choices"]
    events = map(CompletionReply(request, "", model).events, pieces)
    chunks = [json.loads(event.removeprefix("data:"))["choices"][0]["logprobs"] for event in events]
    assert {key: [item for chunk in chunks for item in chunk[key]] for key in whole["logprobs"]} == whole["logprobs"]
    return whole["text"], list(zip(whole["logprobs"]["tokens"], whole["logprobs"]["text_offset"], strict=True))


@pytest.mark.parametrize("name", ENCODERS)
@pytest.mark.parametrize("prompt", ["a 🙂b a", "<s>a b", "ab<s>a", [0, 2, 4, 3], [2, 4]])
@pytest.mark.parametrize("echo", [True, False])
def test_text_offsets_index_the_returned_text(name, prompt, echo):
    text, tokens = scored_completion(name, prompt, "b é<s>a ab🙂b", echo=echo)
    assert [offset for _, offset in tokens] == sorted(offset for _, offset in tokens)
    assert tokens[0][1] == 0
    assert tokens[-1] == ("b", len(text) - 1)
    for token, offset in tokens:
        if "\ufffd" in token:
            assert text[offset] in "é🙂"
        elif token != "<s>":  # SentencePiece puts a space before a text, which is not in it.
            assert text.startswith((token, token.removeprefix(" ")), offset)


def test_no_offset_points_past_a_stop_string():
    assert scored_completion("byte level", "a", "1234", stop="234") == ("1", [("1", 0), ("2", 1), ("3", 1), ("4", 1)])


def test_no_output_hands_the_engine_the_seed_that_means_random():
    model = ModelText(ENCODERS["byte level"], 400, 400)
    first, second = (
        [g.to_submit().seed for g in plan(model, GenerationRequest(["a"], {"seed": -3, "n": 4}))] for _ in "12"
    )
    assert first == second
    assert len(set(first) - {-1}) == 4


def test_a_workers_refusal_of_a_long_prompt_keeps_its_code():
    with pytest.raises(QuantmeshError) as refused:
        sampling.check_prompt([5] * 9, 400, 8)
    with pytest.raises(QuantmeshError) as relayed:
        failures.check_output(failures.failed(refused.value))
    assert error_body(relayed.value)["error"]["code"] == "context_length_exceeded"


@pytest.mark.parametrize("name", ENCODERS)
def test_the_bytes_of_tokens_join_up_to_the_text(name):
    encoder = ENCODERS[name]
    text = "a b🙂 é\xad\n"
    assert b"".join(map(encoder.token_bytes, encoder.encode(text))).lstrip() == text.encode()
