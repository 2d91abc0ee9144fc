import itertools
import json
import shutil

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers, processors

from quantmesh import QuantmeshError, SamplingParams
from quantmesh.outputs import collect
from quantmesh_gateway.api.openai.completion_replies import CompletionReply
from quantmesh_gateway.api.openai.replies import error_body
from quantmesh_gateway.api.openai.requests import CompletionRequest
from quantmesh_gateway.routing.router import Model
from quantmesh_gateway.text.conversation import Conversation
from quantmesh_gateway.text.generation import Generation, GenerationRequest, PreparedRequest, plan
from quantmesh_gateway.text.model_text import ModelText
from quantmesh_gateway.text.output.joiner import Joiner
from quantmesh_gateway.text.output.stops import StopFilter
from quantmesh_gateway.text.prompts.encoder import Prompt, PromptEncoder
from quantmesh_loader.readers.text import read_text
from quantmesh_protos import failures, sampling
from quantmesh_protos.v1.controller_pb2 import Route
from quantmesh_protos.v1.model_pb2 import TextSpec
from quantmesh_protos.v1.worker_pb2 import Output
from tests.support import tiny
from tests.support.gguf_export import export

MESSAGES = [{"role": "user", "content": "a <b> é"}]


def byte_fallback_tokenizer():
    """In the manner of Llama 2."""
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
    generation, pieces = Generation(PreparedRequest(encoder, [Prompt(prompt)], SamplingParams(**params))), []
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
def test_a2_a_stop_string_cut_in_every_way(text, stops, expected, stopped):
    for parts in cuts(text):
        stop, sent = StopFilter(stops), ""
        for part in parts:
            sent += stop.push(part)
            assert expected.startswith(sent)
            if stop.stopped:
                break
        assert (sent + stop.flush(), stop.stopped) == (expected, stopped)


def test_a2_held_text_is_flushed_at_the_length_limit_and_at_an_end_token():
    encoder = ENCODERS["byte level"]
    pieces = stream(encoder, [5], encoder.encode("xST"), stop="STOP")
    assert [(piece.text, piece.finish_reason) for piece in pieces] == [("x", ""), ("", ""), ("ST", "length")]
    assert join(stream(encoder, [5], encoder.encode("xST?"), last="stop", stop="STOP")).text == "xST"


@pytest.mark.parametrize("name", ENCODERS)
@settings(deadline=None, derandomize=True)
@given(text=st.text("ab 🙂é漢\n", min_size=1, max_size=12), start=st.sampled_from(["a", "🙂", "b "]))
def test_a3_characters_split_across_tokens_arrive_whole(name, text, start):
    encoder = ENCODERS[name]
    prompt, whole = encoder.encode(start), encoder.encode(start + text)
    if whole[: len(prompt)] == prompt:
        texts = [piece.text for piece in stream(encoder, prompt, whole[len(prompt) :])]
        assert "".join(texts) == text


@pytest.mark.parametrize("name", ENCODERS)
def test_a3_output_that_ends_inside_a_character_keeps_what_came_before(name):
    encoder = ENCODERS[name]
    prompt, whole = encoder.encode("b"), encoder.encode("b é🙂🙂")
    assert join(stream(encoder, prompt, whole[len(prompt) : -3])).text == " é🙂\ufffd"


def test_a_skipped_special_token_does_not_cost_the_next_word_its_space():
    assert join(stream(ENCODERS["byte fallback"], [4, 0], [2, 0, 2])).text == " a a"


@pytest.mark.parametrize("skip", [True, False])
def test_a_stop_string_may_spell_a_special_token(skip):
    encoder, shown = ENCODERS["byte level"], "" if skip else "<s>"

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
    """The text, and each token with its offset, for a model that adds BOS and writes `output`."""
    tokenizer = Tokenizer.from_str(ENCODERS[name].spec.tokenizer_json)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    encoder = PromptEncoder(TextSpec(tokenizer_json=tokenizer.to_str()))
    request = CompletionRequest(prompt=prompt, logprobs=0, max_tokens=99, **fields)
    [generation] = plan(ModelText(encoder, 400, 400), request.generation_request())
    scores = [{"chosen": {"token_id": token}} for token in generation.prompt.token_ids[1:]]
    tokens, pieces, joiner = encoder.encode(output, False), [], Joiner()
    while not (pieces and pieces[-1].finish_reason):
        token, ending = tokens.pop(0), "" if tokens else "length"
        step = Output(token_id=token, finish_reason=ending, logprobs={"chosen": {"token_id": token}})
        step.MergeFrom(Output(prompt_logprobs=scores))
        pieces.append(generation.advance(step))
        joiner.add(pieces[-1])
    model = Model(Route(vocab_size=1000, max_model_len=100), [], encoder)
    [whole] = CompletionReply(request, "", model).whole(joiner.finish())["choices"]
    events = map(CompletionReply(request, "", model).events, pieces)
    chunks = [json.loads(event.removeprefix("data:"))["choices"][0]["logprobs"] for event in events]
    assert {key: [each for chunk in chunks for each in chunk[key]] for key in whole["logprobs"]} == whole["logprobs"]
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
        elif token != "<s>":  # SentencePiece puts a space before a text, which is not in it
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


@pytest.mark.parametrize("source", ["gguf", "tokenizer_config", "post_processor"])
@pytest.mark.parametrize("by_template", [False, True])
@pytest.mark.parametrize("by_tokenizer", [False, True])
def test_g11_there_is_one_bos_where_either_asks(llama, tmp_path, source, by_template, by_tokenizer):
    path = shutil.copytree(llama, tmp_path / "model")
    tiny.edit_json(path / "tokenizer_config.json", chat_template="{{ bos_token }}" * by_template + tiny.TEMPLATE)
    if source == "gguf":
        path = export(path, tmp_path / "model.gguf", metadata={"tokenizer.ggml.add_bos_token": by_tokenizer})
    elif source == "tokenizer_config":
        tiny.edit_json(path / "tokenizer_config.json", add_bos_token=by_tokenizer)
    elif by_tokenizer:
        tokenizer = Tokenizer.from_str(tiny.tokenizer_json())
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
        tokenizer.save(str(path / "tokenizer.json"))
    encoder = PromptEncoder(read_text(path))
    ids = encoder.prompt(Conversation(MESSAGES)).token_ids
    assert ids[: ids.index(2)] == [0] * (by_template or by_tokenizer)
    assert encoder.encode("hi").count(0) == by_tokenizer
    assert encoder.encode("<s>hi").count(0) == 1


def with_template(source):
    return PromptEncoder(
        TextSpec(tokenizer_json=tiny.tokenizer_json(), chat_template=source, special_tokens={"eos_token": "</s>"})
    )


def test_g12_templates_render_as_in_transformers():
    source = (
        "{{ strftime_now('%Y') }}\n  {% for m in messages %}\n  {% generation %}{{ m | tojson }}{% endgeneration %}\n"
        "{{ m | tojson(indent=2) }}{% break %}{% endfor %}{{ eos_token }}{{ tools is none }}{{ add_generation_prompt }}"
    )
    theirs = transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(tiny.tokenizer_json()), eos_token="</s>"
    )
    expected = theirs.apply_chat_template(MESSAGES, chat_template=source, tokenize=False, add_generation_prompt=True)
    assert with_template(source).prompt(Conversation(MESSAGES)).text == expected


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("", "no chat template"),
        ("{% for %}", "template is broken"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.__class__.mro() }}", "unsafe"),
    ],
)
def test_g12_a_template_that_fails_leaves_completions_working(source, message):
    encoder = with_template(source)
    with pytest.raises(QuantmeshError, match=message):
        encoder.prompt(Conversation(MESSAGES))
    assert encoder.prompt("hi").token_ids == Tokenizer.from_str(tiny.tokenizer_json()).encode("hi").ids


def test_a_tokenizer_that_was_saved_with_truncation_does_not_cut_prompts(tmp_path):
    settings = {"truncation": {"max_length": 4, "strategy": "LongestFirst", "stride": 0}}
    (tmp_path / "tokenizer.json").write_text(json.dumps(json.loads(tiny.tokenizer_json()) | settings))
    assert PromptEncoder(read_text(tmp_path)).encode(tiny.PROSE) == ENCODERS["byte level"].encode(tiny.PROSE)


@pytest.mark.parametrize(
    "source",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{{ 9 ** (9 ** 9) }}",
        "{{ 'a'.ljust(messages | length * 2000000000) | length }}",
        "{% for a in range(99999) %}{{ 'a' * 9999 }}{% endfor %}",
    ],
)
def test_a_template_that_takes_too_much_is_stopped_and_the_next_request_works(source):
    encoder = with_template("{% if messages[0].role == 'user' %}" + source + "{% endif %}fine")
    with pytest.raises(QuantmeshError, match=r"too complex|longer than"):
        encoder.prompt(Conversation(MESSAGES))
    if "**" not in source:  # Jinja works that out when it compiles
        assert encoder.prompt(Conversation([{"role": "system"}])).text == "fine"


@pytest.mark.parametrize(
    "options",
    [{"add_generation_prompt": False}, {"continue_final_message": True}, {"chat_template_kwargs": {"tone": "dry"}}],
)
def test_template_options_are_those_of_transformers(options):
    source, messages = "{{ tone }}" + tiny.TEMPLATE, [*MESSAGES, {"role": "assistant", "content": "It is "}]
    theirs = transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(tiny.tokenizer_json()))
    settings = options.get("chat_template_kwargs", options) | {
        "add_generation_prompt": "chat_template_kwargs" in options
    }
    expected = theirs.apply_chat_template(messages, chat_template=source, tokenize=False, **settings)
    assert with_template(source).prompt(Conversation(messages, **options)).text == expected


@pytest.mark.parametrize("name", ENCODERS)
def test_the_bytes_of_tokens_join_up_to_the_text(name):
    encoder, text = ENCODERS[name], "a b🙂 é\xad\n"
    assert b"".join(map(encoder.token_bytes, encoder.encode(text))).lstrip() == text.encode()


@pytest.mark.parametrize(
    ("added", "ends"), [([], ["<|end|>"]), (["<|return|>", "<|call|>"], ["<|return|>", "<|call|>"])]
)
def test_the_end_of_a_channel_does_not_end_gpt_oss(tmp_path, added, ends):
    tokenizer = Tokenizer.from_str(tiny.tokenizer_json())
    tokenizer.add_special_tokens(["<|end|>", *added])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert list(map(tokenizer.id_to_token, read_text(tmp_path).end_token_ids)) == ["</s>", "<|im_end|>", *ends]


def test_sampling_defaults_come_from_a_gguf_file(llama, tmp_path):
    metadata = {"general.sampling.temp": 0.5, "general.sampling.top_k": 7, "general.sampling.top_p": 9.0}
    assert PromptEncoder(read_text(export(llama, tmp_path / "m.gguf", metadata=metadata))).defaults == {
        "temperature": 0.5,
        "top_k": 7,
    }
