"""What the gateway knows of a model: its text, its sizes, and what it is for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from quantmesh_gateway.text.prompts.encoder import PromptEncoder
from quantmesh_protos import limits, sampling
from quantmesh_protos.errors import invalid
from quantmesh_protos.v1.worker_pb2 import Vocabulary

Task = Literal["generate", "embed", "score"]
_USAGE_HINTS: Mapping[Task, str] = {
    "generate": "it generates text; use /v1/chat/completions or /v1/completions, Chat or Generate",
    "embed": "it is an embedding model; use /v1/embeddings, Embed or LLM.embed",
    "score": "it is a cross-encoder; use /v1/rerank, Rerank or LLM.score",
}


@dataclass(frozen=True)
class ModelText:
    encoder: PromptEncoder
    vocab_size: int
    max_model_len: int
    # This is the id of the LoRA adapter that its requests run under, if any.
    adapter: str = ""

    @property
    def task(self) -> Task:
        spec = self.encoder.spec
        if spec.pooling.scores:
            return "score"
        return "embed" if spec.HasField("pooling") else "generate"

    def require(self, task: Task) -> None:
        """Refuses a model that is for something else, and says how to use it."""
        if self.task != task:
            raise invalid("model", _USAGE_HINTS[self.task])

    def detokenize(self, token_ids: Sequence[int]) -> str:
        if len(token_ids) > limits.TOKENIZED:
            raise invalid("tokens", f"give at most {limits.TOKENIZED}")
        sampling.check_token_ids(token_ids or [0], self.vocab_size)
        return self.encoder.decode(token_ids)

    def vocabulary(self) -> Vocabulary:
        """Gives what a worker needs to apply grammars."""
        size = max(self.vocab_size, self.encoder.tokenizer.get_vocab_size())
        end_token_ids = [token for token in self.encoder.end_token_ids if token < self.vocab_size]
        return Vocabulary(tokenizer_json=self.encoder.spec.tokenizer_json, end_token_ids=end_token_ids, size=size)
