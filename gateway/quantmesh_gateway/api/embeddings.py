"""The bodies and replies of OpenAI's /v1/embeddings, of Jina's and Cohere's /v1/rerank, and of vLLM's /v1/score."""

import abc
import base64
import time
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, StrictBool, StrictInt

from quantmesh_gateway.api.openai.bodies import Body
from quantmesh_gateway.api.openai.field_types import Priority
from quantmesh_gateway.api.openai.request_fields import Refusal
from quantmesh_gateway.routing.access_log import RequestRecord
from quantmesh_gateway.text.conversation import Json
from quantmesh_gateway.text.model_text import Task
from quantmesh_gateway.text.pooling import PoolingRequest, Vectors, best_first
from quantmesh_protos.errors import invalid

_AS_TRAINED = "the model's own files decide that"
_PREFIX = "put the model's instruction before each text"
_TRUNCATE = "use truncate_prompt_tokens"
# These are fields of vLLM, llama-server, Cohere, Jina, Voyage, TEI and Ollama.
_REFUSED = {
    "add_special_tokens": Refusal("a model needs them", (True,)),
    "embd_normalize": Refusal(_AS_TRAINED),
    "embed_dtype": Refusal("values are float32", ("float32",)),
    "endianness": Refusal("values are little-endian", ("native", "little")),
    "messages": Refusal("give text in input"),
    "truncation_side": Refusal("a text is cut at its end", ("right",)),
    **dict.fromkeys(["normalize", "use_activation", "activation", "pooling"], Refusal(_AS_TRAINED)),
    **dict.fromkeys(["input_type", "instruction", "task", "prompt_name", "chat_template_kwargs"], Refusal(_PREFIX)),
    **dict.fromkeys(
        ["truncate", "max_tokens_per_doc", "max_tokens_per_query", "max_chunks_per_doc"], Refusal(_TRUNCATE, (False,))
    ),
    "truncation": Refusal(_TRUNCATE, (False,)),
    "truncation_direction": Refusal("a text is cut at its end", ("right", "Right")),
    "top_k": Refusal("use top_n"),
    "output_dimension": Refusal("use dimensions"),
    "output_dtype": Refusal("values are float32", ("float",)),
    **dict.fromkeys(["embedding_type", "embedding_types"], Refusal("use encoding_format", ("float", ["float"]))),
    "normalized": Refusal(_AS_TRAINED),
    "raw_scores": Refusal(_AS_TRAINED, (False,)),
    **dict.fromkeys(["late_chunking", "return_multivector"], Refusal("each text gives one vector, alone", (False,))),
    "options": Refusal("a model's options are set when it is deployed", ({},)),
    "rank_fields": Refusal("give each document as one text", (["text"],)),
}
_Truncation = Annotated[
    StrictInt | None, Field(description="Cuts each input to this many tokens, or with -1 to the model's context.")
]


class PoolingBody(Body):
    """The body of a route that gives vectors or scores."""

    refused = _REFUSED

    priority: Priority = None

    @abc.abstractmethod
    def pooling_request(self, task: Task) -> PoolingRequest:
        """Makes the request for a model that has that task."""

    @abc.abstractmethod
    def reply(self, vectors: Vectors, record: RequestRecord) -> Json: ...


class EmbeddingRequest(PoolingBody):
    input: str | list[Any] = Field(description="A text, token ids, or a list of either.")
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: StrictInt | None = None
    truncate_prompt_tokens: _Truncation = None

    def pooling_request(self, task: Task) -> PoolingRequest:
        inputs: list[Any] = [self.input] if _is_text_or_ids(self.input) else list(self.input)
        if not all(map(_is_text_or_ids, inputs)):
            raise invalid("input", "give a string, token ids, or a list of either")
        return PoolingRequest(inputs, None, self.dimensions, self.truncate_prompt_tokens, ids_may_be_openais=True)

    def reply(self, vectors: Vectors, record: RequestRecord) -> Json:
        data = [
            {"object": "embedding", "index": index, "embedding": self._encode(vector)}
            for index, vector in enumerate(vectors)
        ]
        return {"object": "list", "data": data, **_model_and_usage(record)}

    def _encode(self, vector: Vectors) -> Any:
        if self.encoding_format == "base64":
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()
        return vector.tolist()


class RerankRequest(PoolingBody):
    query: str
    documents: list[Any] = Field(description="Texts, or objects that each have a text.")
    top_n: Annotated[StrictInt, Field(ge=0)] | None = None
    return_documents: StrictBool | None = None
    truncate_prompt_tokens: _Truncation = None

    def pooling_request(self, task: Task) -> PoolingRequest:
        texts = self._texts()
        return PoolingRequest(texts, [self.query] * len(texts), None, self.truncate_prompt_tokens, "documents")

    def reply(self, vectors: Vectors, record: RequestRecord) -> Json:
        texts = self._texts()
        results = []
        for index, score in best_first(vectors, self.top_n):
            result: Json = {"index": index, "relevance_score": score}
            if self.return_documents is not False:
                result["document"] = {"text": texts[index]}
            results.append(result)
        return {"id": f"rerank-{record.id}", "results": results, **_model_and_usage(record)}

    def _texts(self) -> list[str]:
        return [_document_text(document) for document in self.documents]


class ScoreRequest(PoolingBody):
    queries: str | list[str] | None = Field(default=None, description="One query, or one for each document.")
    documents: str | list[str] | None = None
    # vLLM has had these names for the same two fields.
    text_1: str | list[str] | None = None
    text_2: str | list[str] | None = None
    data_1: str | list[str] | None = None
    data_2: str | list[str] | None = None
    items: str | list[str] | None = None
    truncate_prompt_tokens: _Truncation = None

    def pooling_request(self, task: Task) -> PoolingRequest:
        queries, documents = self._texts()
        truncation = self.truncate_prompt_tokens
        if task == "embed":
            return PoolingRequest([*queries, *documents], None, None, truncation, "documents", normalize=True)
        return PoolingRequest(documents, queries * (len(documents) // len(queries)), None, truncation, "documents")

    def reply(self, vectors: Vectors, record: RequestRecord) -> Json:
        _, documents = self._texts()
        if query_count := len(vectors) - len(documents):
            # An embedding model gave a vector for each text, and a pair's score is their cosine.
            scores = np.sum(vectors[:query_count] * vectors[query_count:], axis=1)
        else:
            scores = vectors[:, 0]
        data = [{"index": index, "object": "score", "score": score} for index, score in enumerate(scores.tolist())]
        head = {"id": f"score-{record.id}", "object": "list", "created": int(time.time())}
        return {**head, "data": data, **_model_and_usage(record)}

    def _texts(self) -> tuple[list[str], list[str]]:
        queries = self._value_of_synonyms("queries", "text_1", "data_1")
        documents = self._value_of_synonyms("documents", "text_2", "data_2", "items")
        queries = [queries] if isinstance(queries, str) else queries
        documents = [documents] if isinstance(documents, str) else documents
        if not queries or not documents or len(queries) not in (1, len(documents)):
            raise invalid("queries", "give documents, and either one query or one for each of them")
        return queries, documents


def _document_text(document: Any) -> str:
    text = document["text"] if isinstance(document, dict) and document.keys() == {"text"} else document
    if not isinstance(text, str):
        raise invalid("documents", "give strings, or objects with only a text")
    return text


def _is_text_or_ids(value: Any) -> bool:
    if isinstance(value, str):
        return True
    # `isinstance` would take true and false for token ids.
    return isinstance(value, list) and bool(value) and all(type(item) is int for item in value)


def _model_and_usage(record: RequestRecord) -> Json:
    usage = {"prompt_tokens": record.prompt_tokens, "total_tokens": record.prompt_tokens}
    return {"model": record.model, "usage": usage}
