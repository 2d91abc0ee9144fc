"""Recurrent states: their snapshots, preemption and memory, on a tiny Qwen3.5."""

import gguf
import pytest
import torch

from quantmesh import QuantmeshError, SamplingParams
from quantmesh_infer.engine.cache import sizing
from quantmesh_infer.model.decoder import declare_states
from tests.support import converter, llama_cpp, loading, tiny
from tests.support.compare import EXACT, MATCH, MATCH_INT8, relative_error
from tests.support.families import MODELS
from tests.support.server import launch
from tests.support.stored_llm import stored_llm
from tests.support.traffic import disturbed, text

TOKENS = tiny.TOKENS * 8
# The factors are keys and values, positions, KV heads, the head size and float32's size.
PAGE_BYTES = 2 * 16 * 2 * 64 * 4
# Two layers each keep, in float32, the delta rule's state and those of three convolutions.
SLOT_BYTES = 2 * 4 * (6 * 32 * 32 + 3 * (64 + 64 + 192))
SHORT_PROMPTS = [TOKENS[index % 2 : 30 + 9 * index] for index in range(7)]
PARAMS = SamplingParams(seed=1, max_tokens=40, ignore_eos=True, logprobs=0)
# As Qwen3.5's does, it opens a thought for the reply, and drops the thoughts of earlier ones.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content.split('</think>')[-1] }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n<think>"
)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("qwen"), **MODELS["qwen3_5"])


@pytest.fixture(scope="module")
def texts_without_reuse(qwen):
    with stored_llm(qwen, enable_prefix_caching=False) as llm:
        return texts(llm.generate(SHORT_PROMPTS, PARAMS))


def texts(results):
    return [(result.outputs[0].token_ids, result.outputs[0].cumulative_logprob) for result in results]


def test_greedy_output_after_a_chunked_prompt_equals_transformers(qwen):
    expected = tiny.load(qwen).generate(torch.tensor([TOKENS]), max_new_tokens=20, do_sample=False, eos_token_id=None)
    with stored_llm(qwen, **EXACT) as llm:
        [result] = llm.generate([TOKENS], SamplingParams(temperature=0, max_tokens=20, ignore_eos=True))
    assert result.outputs[0].token_ids == expected[0, len(TOKENS) :].tolist()


@pytest.mark.parametrize("ranks", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_a_prefix_is_reused_from_a_snapshot_and_changes_no_logprob(qwen, ranks):
    with (
        stored_llm(qwen, tensor_parallel_size=ranks) as llm,
        stored_llm(qwen, tensor_parallel_size=ranks, enable_prefix_caching=False) as plain,
    ):
        [(reply, _)] = texts(llm.generate([TOKENS[:300]], PARAMS))
        later = [[*TOKENS[:300], *reply, 5], TOKENS[:300], [*TOKENS[:150], *[7] * 100], [*TOKENS[:150], 8]]
        results = [llm.generate([prompt], PARAMS)[0] for prompt in later]
        assert texts(results) == texts(plain.generate(later, PARAMS))
    assert [result.num_cached_tokens for result in results] == [336, 288, 0, 144]


@pytest.mark.parametrize("name", ["lfm2", "granite_hybrid", "gemma4_e2b", "glm4_moe_lite"])
def test_other_families_reuse_prefixes_and_are_preempted_without_a_change(tmp_path, name):
    folder = tiny.save(tmp_path, **MODELS[name])
    prompts = [TOKENS[: 50 + 9 * n] for n in range(4)]
    spec = loading.entry(folder).manifest.spec
    memory = sizing.context_bytes(spec, "float32", 160) + 3 * sizing.slot_bytes(declare_states(spec))
    with stored_llm(folder, max_model_len=128, kv_cache_memory_bytes=memory) as tight, stored_llm(folder) as roomy:
        expected = texts(roomy.generate(prompts, PARAMS))
        assert texts(tight.generate(prompts, PARAMS)) == expected
        again = roomy.generate(prompts, PARAMS)
    assert texts(again) == expected
    assert all(result.num_cached_tokens >= 32 for result in again)


def test_the_next_turn_reuses_its_prefix_although_the_template_drops_the_reasoning(qwen):
    chat = [{"role": "user", "content": tiny.PROSE[:400]}]
    with stored_llm(qwen, chat_template=TEMPLATE) as llm:
        [first] = llm.chat(chat, SamplingParams(max_tokens=200, ignore_eos=True))
        chat += [{"role": "assistant", "content": "hm</think>Yes."}, {"role": "user", "content": "Why?"}]
        [second] = llm.chat(chat, PARAMS)
    assert len(first.prompt_token_ids) - 24 < second.num_cached_tokens < len(first.prompt_token_ids)


@pytest.mark.parametrize(("pages", "slots"), [(8, 1), (8, 2), (9, 3), (300, 40)])
def test_requests_that_lack_pages_or_slots_give_what_they_give_alone(qwen, texts_without_reuse, pages, slots):
    memory = {"max_model_len": 128, "kv_cache_memory_bytes": pages * PAGE_BYTES + slots * SLOT_BYTES}
    with stored_llm(qwen, **memory) as llm:
        for _ in range(2):
            assert texts(llm.generate(SHORT_PROMPTS, PARAMS)) == texts_without_reuse


def test_states_count_against_the_caches_memory(qwen):
    with pytest.raises(QuantmeshError, match=f"need a KV cache of {8 * PAGE_BYTES + SLOT_BYTES:,} bytes"):
        loading.engine(qwen, max_model_len=128, kv_cache_memory_bytes=8 * PAGE_BYTES + SLOT_BYTES - 1)


@pytest.mark.slow
def test_a_stream_goes_on_with_the_same_text_when_its_worker_dies(qwen):
    with launch(qwen, "--served-model-name", "m") as server:
        expected = text(server.wait().url, 900)
        worker = server.worker
        assert disturbed(server.url, 900, worker.kill) == expected
        assert server.replicas()[0]["restarts"] == 1


@pytest.mark.parametrize("ranks", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_a_q4_k_m_file_whose_blocks_span_value_heads_matches_llama_cpp(tmp_path, ranks):
    sizes = {"linear_num_value_heads": 4, "linear_key_head_dim": 64, "linear_value_head_dim": 64}
    f32 = converter.convert(tiny.save(tmp_path, **MODELS["qwen3_5"] | sizes), tmp_path / "f32.gguf")
    quantized = llama_cpp.quantize(f32, tmp_path / "q4.gguf", "Q4_K_M")
    expected = llama_cpp.logits(llama_cpp.quantize(quantized, tmp_path / "back.gguf", "F16", again=True), tiny.TOKENS)
    with stored_llm(quantized, tensor_parallel_size=ranks, **EXACT) as llm:
        # The bound is wide because llama.cpp rounds activations to 16 bits.
        assert relative_error(llm.logits(tiny.TOKENS), expected) < 0.02


def test_the_older_gguf_layout_with_separate_projections(qwen, tmp_path):
    file = converter.convert(qwen, tmp_path / "model.gguf", merged=False)
    assert b"ssm_alpha.weight" in file.read_bytes()
    assert relative_error(loading.logits(file, **EXACT), tiny.logits(qwen)) < MATCH


@pytest.mark.parametrize("says_its_order", [True, False])
def test_ollamas_dialect_is_read_if_it_says_how_the_value_heads_lie(qwen, tmp_path, says_its_order):
    reader = gguf.GGUFReader(converter.convert(qwen, tmp_path / "usual.gguf", merged=False))
    writer = gguf.GGUFWriter(file := tmp_path / "blob.gguf", "qwen35")
    for key, field in reader.fields.items():
        if key.startswith(("qwen35.", "tokenizer.")) and key != "qwen35.attention.head_count_kv":
            writer.add_key_value(key, field.contents(), field.types[0], field.types[-1])
    writer.add_array("qwen35.attention.head_count_kv", [0, 2, 0])
    if says_its_order:
        writer.add_bool("qwen35.ssm.v_head_reordered", True)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name.replace("ssm_dt.bias", "ssm_dt"), tensor.data)
    for name in ("v.patch_embed.weight", "mtp.fc.weight"):
        writer.add_tensor(name, reader.tensors[0].data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    if says_its_order:
        assert relative_error(loading.logits(file, **EXACT), tiny.logits(qwen)) < MATCH
    else:
        with pytest.raises(QuantmeshError, match="Ollama's own dialect"):
            loading.entry(file)


def test_quantization_at_load_leaves_the_small_tensors_alone(qwen):
    assert relative_error(loading.logits(qwen, quantization="int8", **EXACT), tiny.logits(qwen)) < MATCH_INT8
    assert loading.stored(qwen, "layers.0.delta_value", quantization="int8").bits == 8
    assert loading.stored(qwen, "layers.0.delta_alpha", quantization="int8").is_dense
