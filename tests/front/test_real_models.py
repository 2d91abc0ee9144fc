"""SmolLM2-135M and SmolLM3-3B against transformers and llama.cpp."""

from functools import partial
from pydoc_data.topics import topics

import numpy as np
import pytest
import transformers
from tokenizers import Tokenizer

from quantmesh import LLM, SamplingParams, load_tokenizer
from tests.support import converter, llama_cpp, loading, tiny
from tests.support.compare import kl

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def tokenizer(smol):
    return transformers.AutoTokenizer.from_pretrained(smol)


@pytest.fixture(scope="module")
def tokens(tokenizer):
    return tokenizer.encode(tiny.PROSE)


@pytest.fixture(scope="module")
def passages(tokenizer, tokens):
    """Enough tokens that two equally good roundings have a mean KL within a few percent of each other."""
    return [tokens, *(tokenizer.encode(topics[name])[:400] for name in ("execmodel", "objects", "exceptions"))]


def mean_kls(passages, exact, *others):
    """Gives the mean KL of each of `others` from `exact`. All of them are functions from a passage to its logits."""
    by_passage = []
    for tokens in passages:
        exact_logits = exact(tokens)
        by_passage.append([kl(exact_logits, other(tokens)) for other in others])
    return np.concatenate(by_passage, axis=1).mean(axis=1)


@pytest.fixture(scope="module")
def reference(smol):
    return tiny.load(smol)


@pytest.fixture(scope="module")
def dense(reference, tokens):
    return tiny.logits(reference, tokens)


def test_dense_logits_match_transformers_for_every_token(tokens, dense):
    with LLM(tiny.SMOL) as llm:
        assert kl(dense, llm.logits(tokens)).max() < 1e-3


def test_llama_cpp_and_quantmesh_both_read_the_exported_file_as_the_original(smol_gguf, tokens, dense):
    assert kl(dense, llama_cpp.logits(smol_gguf("F16"), tokens)).mean() < 2e-4
    assert kl(dense, loading.logits(smol_gguf("F16"), tokens)).max() < 1e-3


def assert_kl_is_within_a_tenth_of_llama_cpps(smol, file, passages):
    exact = partial(tiny.logits, llama_cpp.dequantized_model(smol, file))
    our_kl, their_kl = mean_kls(passages, exact, loading.engine(file).logits, partial(llama_cpp.logits, file))
    print(f"{file.stem}: {our_kl:.5f} against {their_kl:.5f}")
    assert our_kl <= 1.1 * their_kl
    with loading.entry(file) as entry:
        assert sum(path.stat().st_size for path in entry.path.iterdir()) <= 1.05 * file.stat().st_size


def test_kl_on_one_passage_is_within_a_tenth_of_llama_cpps_own(smol, smol_gguf, tokens):
    assert_kl_is_within_a_tenth_of_llama_cpps(smol, smol_gguf("Q4_K_M"), [tokens])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Q4_K_M", "Q4_0", "Q5_0", "Q8_0", "Q6_K"])
def test_kl_is_within_a_tenth_of_llama_cpps_own(smol, smol_gguf, passages, kind):
    assert_kl_is_within_a_tenth_of_llama_cpps(smol, smol_gguf(kind), passages)


@pytest.mark.slow
def test_int8_at_load_is_as_exact_as_llama_cpp_on_q8_0(smol, smol_gguf, reference, passages):
    rounded = loading.engine(smol, quantization="int8").logits, partial(llama_cpp.logits, smol_gguf("Q8_0"))
    our_kl, their_kl = mean_kls(passages, partial(tiny.logits, reference), *rounded)
    print(f"int8: {our_kl:.5f} against {their_kl:.5f}")
    assert our_kl <= 1.1 * their_kl


@pytest.mark.slow
def test_rotation_lowers_the_kl_of_int8(smol, reference, passages):
    engines = (loading.engine(smol, quantization="int8", quant_kwargs={"rotate": rotate}) for rotate in (True, False))
    rotated, unrotated = mean_kls(passages, partial(tiny.logits, reference), *(engine.logits for engine in engines))
    print(f"int8: {rotated:.5f} rotated, and {unrotated:.5f} unrotated")
    assert rotated < unrotated


@pytest.mark.slow
def test_an_int16_kv_cache_is_more_exact_than_bfloat16_at_depth(smol, tokenizer):
    tokens = tokenizer.encode(topics["specialnames"])[:4096]
    exact, int16, bfloat16 = (
        loading.engine(smol, kv_cache_dtype=dtype).logits(tokens)[-512:].copy()
        for dtype in ("float32", "int16", "bfloat16")
    )
    print(f"int16 KV cache: {kl(exact, int16).mean():.7f}, and bfloat16: {kl(exact, bfloat16).mean():.7f}")
    assert 0 < kl(exact, int16).mean() < kl(exact, bfloat16).mean()


@pytest.mark.slow
def test_the_kl_of_an_int8_kv_cache(smol, passages):
    exact, rounded = (loading.engine(smol, kv_cache_dtype=dtype).logits for dtype in ("float32", "int8"))
    [divergence] = mean_kls(passages, exact, rounded)
    print(f"int8 KV cache: {divergence:.5f}")
    # The bound is what int8 activations cost.
    assert 0 < divergence < 0.003


def test_the_tokenizer_in_a_gguf_file_equals_the_original(smol, smol_gguf):
    from_gguf = load_tokenizer(smol_gguf("F16"))
    original = Tokenizer.from_file(f"{smol}/tokenizer.json")
    for text in (tiny.PROSE, "  12345 apples\t\n\n🙂 漢字 naïve   ", "<|im_start|>user\nhi<|im_end|>", "x  1"):
        assert from_gguf.encode(text).ids == original.encode(text).ids
        assert from_gguf.decode(from_gguf.encode(text).ids, skip_special_tokens=False) == text


def test_chat_from_a_gguf_file_equals_transformers(reference, smol_gguf, tokenizer):
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    length = prompt["input_ids"].shape[1]
    expected = reference.generate(**prompt, max_new_tokens=40, do_sample=False)[0].tolist()
    with LLM(smol_gguf("F16")) as llm:
        [result] = llm.chat(QUESTION, SamplingParams(temperature=0, max_tokens=40))
    assert (result.prompt_token_ids, result.outputs[0].token_ids) == (expected[:length], expected[length:])
    assert result.outputs[0].text == tokenizer.decode(expected[length:], skip_special_tokens=True)
    assert result.outputs[0].finish_reason == "stop"


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_smollm3_from_safetensors_and_as_q4_k_m(tmp_path):
    """It downloads 6 GB, and needs 16 GB of memory."""
    folder = tiny.download("HuggingFaceTB/SmolLM3-3B", shards=2)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    passages = [tokenizer.encode(text)[:300] for text in (tiny.PROSE, topics["execmodel"], topics["objects"])]
    [dense] = mean_kls(
        passages[:1], partial(tiny.logits, folder), lambda tokens: loading.logits(folder, tokens, max_model_len=512)
    )
    file = llama_cpp.quantize(converter.convert(folder, tmp_path / "bf16.gguf", "bf16"), tmp_path / "q4.gguf", "Q4_K_M")
    exact = partial(tiny.logits, llama_cpp.dequantized_model(folder, file))
    our_kl, their_kl = mean_kls(
        passages, exact, loading.engine(file, max_model_len=512).logits, partial(llama_cpp.logits, file)
    )
    print(f"SmolLM3-3B: dense {dense:.6f}; Q4_K_M {our_kl:.5f} against {their_kl:.5f}")
    assert dense < 1e-3
    assert our_kl <= 1.1 * their_kl
