"""What an embedding model or a cross-encoder is given, and how much is read to get there."""

import pytest
from tokenizers import Tokenizer, processors

from quantmesh import QuantmeshError
from quantmesh_gateway.api.embeddings import EmbeddingRequest, RerankRequest
from quantmesh_gateway.text.conversation import Conversation
from quantmesh_gateway.text.generation import GenerationRequest, plan
from quantmesh_gateway.text.model_text import ModelText
from quantmesh_gateway.text.pooling import Pooling, PoolingRequest
from quantmesh_gateway.text.prompts.encoder import PromptEncoder
from quantmesh_gateway.text.prompts.infill import Infill
from quantmesh_protos.v1.model_pb2 import TextSpec
from tests.support import tiny

HUGE = tiny.PROSE * (4_000_000 // len(tiny.PROSE))


class Watched:
    """Passes everything on to a real tokenizer, and notes its work."""

    def __init__(self, tokenizer):
        self._tokenizer = tokenizer
        self.characters = 0
        self.leftover_pieces = 0

    def __getattr__(self, name):
        return getattr(self._tokenizer, name)

    def encode_batch_fast(self, texts, **options):
        self.characters += sum(map(len, texts))
        return self._tokenizer.encode_batch_fast(texts, **options)

    def post_process(self, *parts):
        whole = self._tokenizer.post_process(*parts)
        self.leftover_pieces += len(whole.overflowing)
        return whole


def tokenizer_with(frame, end_id=1):
    tokenizer = Tokenizer.from_str(tiny.tokenizer_json())
    tokenizer.add_special_tokens(["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"])
    specials = [("<s>", 0), ("</s>", end_id)]
    tokenizer.post_processor = processors.TemplateProcessing(frame, f"{frame} $B:1 </s>:1", specials)
    return tokenizer


def model_with(frame="<s> $A </s>", end_id=1, **spec):
    encoder = PromptEncoder(TextSpec(tokenizer_json=tokenizer_with(frame, end_id).to_str(), **spec))
    encoder.tokenizer = Watched(encoder.tokenizer)
    return ModelText(encoder, 200_000, 512)


def embedded(model, given, **fields):
    return Pooling(model, EmbeddingRequest(model="m", input=given, **fields).pooling_request("embed")).prompts


@pytest.mark.parametrize("frame", ["$A", "<s> $A", "$A </s>", "<s> $A </s>"])
def test_ids_that_may_be_openais_are_refused(frame):
    model = model_with(frame, pooling={"dimensions": 4})
    # To OpenAI's tokenizer, 0 is an exclamation mark and 1 is a quote.
    with pytest.raises(QuantmeshError, match=r"cannot be told .* check_embedding_ctx_length=False"):
        embedded(model, [[0, 9906, 1917, 1]])
    ids = model.encoder.encode("A llama")
    assert Pooling(model, PoolingRequest([ids])).prompts == [ids]


@pytest.mark.parametrize(("frame", "end_id"), [("<s> $A </s>", 1), ("<s> $A </s>", 102), ("$A </s>", 151_643)])
def test_ids_that_can_only_be_the_models_are_taken(frame, end_id):
    ids = tokenizer_with(frame, end_id).encode("A llama").ids
    assert embedded(model_with(frame, end_id, pooling={"dimensions": 4}), ids) == [ids]


@pytest.mark.parametrize("limit", [511, 512])
@pytest.mark.parametrize("sizes", [(20, 9000), (9000, 20), (700, 9000), (9000, 9050), (9050, 9000), (20, 30)])
def test_a_pair_is_cut_as_its_tokenizer_would_cut_it(sizes, limit):
    query, document = (HUGE[:size] for size in sizes)
    reference = tokenizer_with("<s> $A </s>")
    reference.enable_truncation(limit)
    request = RerankRequest(model="m", query=query, documents=[document] * 2, truncate_prompt_tokens=limit)
    pooling = Pooling(model_with(pooling={"dimensions": 1, "scores": True}), request.pooling_request("score"))
    expected = reference.encode(query, document)
    assert pooling.prompts == [expected.ids] * 2
    assert pooling.groups[0].second_starts[0] == expected.type_ids.index(1)


def test_cutting_a_pair_costs_in_proportion_to_what_is_kept():
    model = model_with(pooling={"dimensions": 1, "scores": True})
    request = RerankRequest(model="m", query=HUGE[:60_000], documents=[HUGE[:60_000], HUGE], truncate_prompt_tokens=512)
    assert list(map(len, Pooling(model, request.pooling_request("score")).prompts)) == [512, 512]
    assert model.encoder.tokenizer.leftover_pieces < 10
    assert model.encoder.tokenizer.characters < 200_000


def test_a_huge_text_is_cut_or_refused_after_its_start():
    model = model_with(pooling={"dimensions": 4})
    reference = tokenizer_with("<s> $A </s>")
    reference.enable_truncation(512)
    assert embedded(model, HUGE, truncate_prompt_tokens=-1) == [reference.encode(HUGE[:9000]).ids]
    with pytest.raises(QuantmeshError, match="input 0 has more than 512 tokens"):
        embedded(model, HUGE)
    with pytest.raises(QuantmeshError, match=r"input 0 has \d+ tokens"):
        embedded(model, [HUGE[:4000]] * 1000)
    assert model.encoder.tokenizer.characters < 200_000


@pytest.mark.parametrize("kind", ["text", "chat", "earlier answer", "infill"])
def test_a_huge_prompt_is_refused_after_its_start(kind):
    given = {
        "text": HUGE,
        "chat": Conversation([{"role": "user", "content": HUGE}]),
        "earlier answer": Conversation([{"role": "assistant", "content": HUGE}, {"role": "user", "content": "Hi"}]),
        "infill": Infill(HUGE, ""),
    }[kind]
    model = model_with(chat_template=tiny.TEMPLATE)
    with pytest.raises(QuantmeshError, match="more than 512"):
        plan(model, GenerationRequest([given], {}))
    assert model.encoder.tokenizer.characters < 100_000
