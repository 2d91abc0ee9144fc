"""`LLM.embed` and `LLM.score`, against sentence-transformers."""

import json
import shutil

import numpy as np
import pytest
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

from quantmesh import LLM, QuantmeshError
from tests.support import converter, embedders, loading, tiny
from tests.support.compare import EXACT
from tests.support.embedders import E5, MINILM, RERANKER, TEXTS

QUERY = "Why does cooking take longer on a mountain?"
LONG = tiny.PROSE * 5


def embed(llm, texts=TEXTS, **options):
    return np.array([result.outputs.embedding for result in llm.embed(texts, **options)])


def reference(folder, texts=TEXTS, **options):
    return SentenceTransformer(str(folder), device="cpu").encode(texts, **options)


def assert_close(found, expected, cosine=0.9999):
    found_lengths = np.linalg.norm(found, axis=1)
    expected_lengths = np.linalg.norm(expected, axis=1)
    np.testing.assert_allclose(found_lengths, expected_lengths, rtol=1e-3)
    assert ((found * expected).sum(axis=1) / found_lengths / expected_lengths).min() > cosine


def score(llm, queries, documents, **options):
    return [result.outputs.score for result in llm.score(queries, documents, **options)]


@pytest.fixture(scope="module")
def minilm():
    with LLM(MINILM) as llm:
        yield llm


@pytest.mark.parametrize("repo", [MINILM, pytest.param(E5, marks=pytest.mark.slow)])
def test_real_models_match_also_when_a_text_is_cut(repo):
    texts = [*TEXTS, LONG, ""]
    expected = reference(embedders.download(repo), texts)
    with LLM(repo) as llm:
        assert_close(embed(llm, texts, truncate_prompt_tokens=-1), expected)
    with LLM(repo, quantization="int8") as llm:
        assert_close(embed(llm, texts, truncate_prompt_tokens=-1), expected, 0.998)


def test_a_vector_does_not_depend_on_its_batch(minilm):
    alone = np.concatenate([embed(minilm, text) for text in TEXTS])
    np.testing.assert_array_equal(embed(minilm, TEXTS * 12), np.tile(alone, (12, 1)))
    np.testing.assert_array_equal(embed(minilm, [minilm.embed(TEXTS[0])[0].prompt_token_ids]), alone[:1])


def test_fewer_dimensions_are_normalized_again(minilm):
    expected = reference(embedders.download(MINILM), truncate_dim=100, normalize_embeddings=True)
    assert_close(embed(minilm, dimensions=100), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda llm: llm.embed(["a", LONG]), r"prompts 1 has \d+ tokens.* is 256; .*truncate_prompt_tokens"),
        (lambda llm: llm.embed("a", dimensions=385), "dimensions: give a number from 1 to 384"),
        (lambda llm: llm.embed("a", truncate_prompt_tokens=257), "from 4 to 256"),
        (lambda llm: llm.embed([[9906, 1917]]), "another tokenizer's"),
        (lambda llm: llm.embed("\ud800"), "not valid Unicode"),
        (lambda llm: llm.generate("a"), "it is an embedding model"),
        (lambda llm: llm.score("a", "b"), "it is an embedding model"),
        (lambda llm: llm.logits([1]), "gives no logits"),
    ],
)
def test_a_bad_request_is_refused(minilm, call, message):
    with pytest.raises(QuantmeshError, match=message):
        call(minilm)


def test_the_real_cross_encoder_has_the_same_scores_and_order():
    pairs = [*((QUERY, text) for text in (*TEXTS, LONG)), (LONG, QUERY), (LONG, LONG[7:])]
    expected = CrossEncoder(str(embedders.download(RERANKER)), device="cpu").predict(pairs)
    with LLM(RERANKER) as llm:
        found = score(llm, *zip(*pairs, strict=True), truncate_prompt_tokens=-1)
        assert score(llm, QUERY, TEXTS) == found[: len(TEXTS)]
        with pytest.raises(QuantmeshError, match="it is a cross-encoder"):
            llm.embed("a")
    np.testing.assert_allclose(found, expected, atol=1e-3)
    np.testing.assert_array_equal(np.argsort(found), np.argsort(expected))


def test_bert_matches_from_gguf(tmp_path):
    folder = embedders.download(MINILM)
    with LLM(embedders.to_gguf(folder, tmp_path / "minilm.gguf", "f16")) as llm:
        assert_close(embed(llm), reference(folder))


def test_a_cross_encoder_whose_gguf_file_lacks_the_pooler_is_refused(tmp_path):
    with pytest.raises(QuantmeshError, match="has left out this cross-encoder's pooler"):
        loading.entry(embedders.to_gguf(embedders.download(RERANKER), tmp_path / "reranker.gguf", "f16"))


@pytest.mark.parametrize(("real_tokenizer", "repeats"), [(False, 2), pytest.param(True, 3, marks=pytest.mark.slow)])
def test_xlm_roberta_matches_from_both_formats_and_beyond_one_span(tmp_path, real_tokenizer, repeats):
    folder = embedders.save_xlm_roberta(tmp_path / "model", real_tokenizer=real_tokenizer)
    embedders.add_modules(folder, "cls_token", "Normalize")
    texts = [*TEXTS, tiny.PROSE * repeats]
    expected = reference(folder, texts)
    for model in (folder, embedders.to_gguf(folder, tmp_path / "model.gguf")):
        with LLM(model, **EXACT) as llm:
            assert len(llm.embed(texts)[-1].prompt_token_ids) > 512
            np.testing.assert_allclose(embed(llm, texts), expected, atol=1e-4)


@pytest.mark.slow
def test_xlm_robertas_cross_encoder_matches_from_both_formats(tmp_path):
    folder = embedders.save_xlm_roberta(
        tmp_path / "model", transformers.XLMRobertaForSequenceClassification, num_labels=1
    )
    expected = CrossEncoder(str(folder), device="cpu").predict([(QUERY, text) for text in TEXTS])
    for model in (folder, embedders.to_gguf(folder, tmp_path / "model.gguf")):
        with LLM(model, **EXACT) as llm:
            np.testing.assert_allclose(score(llm, QUERY, TEXTS), expected, atol=1e-4)


@pytest.fixture
def pooled_decoder(tmp_path):
    folder = tiny.save(tmp_path / "model", tiny.make("qwen3", head_dim=32, tie_word_embeddings=True).model)
    # Qwen3-Embedding names this architecture, although it has no head.
    tiny.edit_json(folder / "config.json", architectures=["Qwen3ForCausalLM"])
    tiny.edit_json(
        folder / "tokenizer_config.json", pad_token="</s>", chat_template=None, tokenizer_class="TokenizersBackend"
    )
    return folder


@pytest.mark.parametrize(("pooling", "ranks"), [("lasttoken", 2), ("mean_tokens", 1)])
def test_a_pooled_decoder_matches_from_both_formats(pooled_decoder, tmp_path, pooling, ranks):
    folder = embedders.add_modules(pooled_decoder, pooling, "Normalize")
    texts = [tiny.PROSE, *TEXTS]
    expected = reference(folder, texts)
    for model in (folder, converter.convert(folder, tmp_path / "model.gguf")):
        with LLM(model, tensor_parallel_size=ranks, **EXACT) as llm:
            # A text of this length takes two steps.
            assert len(llm.embed(texts)[0].prompt_token_ids) > 512
            np.testing.assert_allclose(embed(llm, texts), expected, atol=1e-4)


def test_the_files_of_todays_sentence_transformers_are_honoured(pooled_decoder, tmp_path):
    options = {"prompts": {"query": "Query: "}, "default_prompt_name": "query"}
    model = SentenceTransformer(str(embedders.add_modules(pooled_decoder, "lasttoken")), device="cpu", **options)
    model.max_seq_length = 40
    model.save(str(tmp_path / "saved"), create_model_card=False)
    with LLM(tmp_path / "saved", **EXACT) as llm:
        np.testing.assert_allclose(embed(llm, truncate_prompt_tokens=-1), reference(tmp_path / "saved"), atol=1e-3)


def test_what_cannot_be_honoured_is_refused_at_load(llama, tmp_path):
    folder = shutil.copytree(embedders.download(MINILM), tmp_path / "model")
    for options, message in (({"quantization": "auto"}, "use int8"), ({"tensor_parallel_size": 2}, "one rank")):
        with pytest.raises(QuantmeshError, match=message):
            loading.entry(folder, **options)
    with pytest.raises(QuantmeshError, match=r"asks for \['max_tokens'\]"):
        loading.entry(embedders.add_modules(folder, "max_tokens"))
    with pytest.raises(QuantmeshError, match="Pooling, Dense are not supported"):
        loading.entry(embedders.add_modules(folder, "mean_tokens", "Dense"))
    (folder / "modules.json").write_text(json.dumps({"type": "Pooling"}))
    with pytest.raises(QuantmeshError, match="should hold a list"):
        loading.entry(folder)
    with LLM(llama) as llm, pytest.raises(QuantmeshError, match="it generates text"):
        llm.embed("a")
