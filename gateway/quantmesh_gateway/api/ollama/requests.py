"""The bodies of Ollama's routes.

Ollama cuts a chat to `num_ctx` without saying so. Here a prompt is read whole or refused, so `num_ctx`, `truncate` and
`shift` are taken, and never make the model see less than it was sent.
"""

import abc
import base64
import dataclasses
from typing import Annotated, Any

from pydantic import Field, StrictBool, StrictInt

from quantmesh_gateway.api.embeddings import PoolingBody
from quantmesh_gateway.api.openai.bodies import Body, SingleOutputBody
from quantmesh_gateway.api.openai.field_types import FAIL_FAST, ObjectList
from quantmesh_gateway.api.openai.translations import translate_options, translate_thinking
from quantmesh_gateway.routing.access_log import RequestRecord
from quantmesh_gateway.text.content import Content, ImagePart, Part, TextPart
from quantmesh_gateway.text.conversation import Conversation, Json
from quantmesh_gateway.text.generation import GenerationRequest
from quantmesh_gateway.text.model_text import Task
from quantmesh_gateway.text.pooling import PoolingRequest, Vectors
from quantmesh_gateway.text.prompts.encoder import Input
from quantmesh_gateway.text.prompts.infill import Infill
from quantmesh_protos.errors import invalid

# These count where neither a request nor its model has a value.
DEFAULT_SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.9}
_Texts = Annotated[list[str], FAIL_FAST]


def nanoseconds(seconds: float | None) -> int:
    return round((seconds or 0) * 1e9)


def _drop_context_size(values: Json) -> None:
    if isinstance(values.get("options"), dict):
        values["options"].pop("num_ctx", None)


class OllamaGeneration(SingleOutputBody):
    """What the bodies of /api/chat and /api/generate share."""

    stream: bool | None = True
    keep_alive: float | str | None = Field(default=None, description="A model sleeps by its --idle-timeout instead.")
    truncate: StrictBool | None = Field(default=None, description="A prompt that is too long is refused in any case.")
    shift: StrictBool | None = Field(default=None, description="An output ends with the context in any case.")
    reasoning_effort: str | None = Field(default=None, description="As think.")

    @classmethod
    def _translate(cls, values: Json) -> None:
        _drop_context_size(values)
        super()._translate(values)
        translate_thinking(values)
        # Ollama's clients send null for a default.
        if values.get("stream") is None:
            values["stream"] = True

    @property
    @abc.abstractmethod
    def only_loads(self) -> bool:
        """Whether it has no prompt, and so only asks that the model is loaded."""

    @property
    def asks_to_unload(self) -> bool:
        return self.only_loads and self.keep_alive in (0, "0", "0s", "0m", "0h")

    @abc.abstractmethod
    def _input(self) -> Input: ...

    def generation_request(self) -> GenerationRequest:
        return dataclasses.replace(self._single_request(self._input()), dialect_defaults=DEFAULT_SAMPLING)


class OllamaChat(OllamaGeneration):
    messages: ObjectList | None = Field(default=None, examples=[[{"role": "user", "content": "Hello"}]])
    tools: ObjectList | None = None

    @property
    def only_loads(self) -> bool:
        return not self.messages

    def _input(self) -> Input:
        messages = [_message(given, f"messages[{index}]") for index, given in enumerate(self.messages or ())]
        ends_with_assistant = messages[-1].get("role") == "assistant" and not messages[-1].get("tool_calls")
        # Ollama goes on from a last message of the assistant. An empty one only opens the turn.
        if ends_with_assistant and not messages[-1]["content"]:
            return Conversation(messages[:-1], self.tools, reasoning_effort=self.reasoning_effort)
        return Conversation(
            messages, self.tools, continue_final_message=ends_with_assistant, reasoning_effort=self.reasoning_effort
        )


class OllamaGenerate(OllamaGeneration):
    prompt: str | None = None
    system: str | None = None
    suffix: str | None = Field(default=None, description="The text after a gap, which the model then fills.")
    raw: StrictBool | None = Field(default=None, description="With this, the prompt does not go through the template.")
    images: _Texts | None = Field(default=None, description="Files, in base64.")

    @property
    def only_loads(self) -> bool:
        return not (self.prompt or self.suffix or self.images)

    def _input(self) -> Input:
        prompt = self.prompt or ""
        if self.raw or self.suffix:
            for name in ("system", "images"):
                if getattr(self, name):
                    raise invalid(name, "it needs the chat template, so it cannot be combined with raw or suffix")
            return Infill(prompt, self.suffix) if self.suffix else prompt
        system = [{"role": "system", "content": self.system}] if self.system else []
        user = {"role": "user", "content": _content(prompt, self.images, "images")}
        return Conversation([*system, user], reasoning_effort=self.reasoning_effort)


def _message(given: Json, field: str) -> Json:
    message = {key: value for key, value in given.items() if key not in ("images", "thinking", "tool_name")}
    message["content"] = _content(given.get("content") or "", given.get("images"), field)
    renamed = {"reasoning_content": given.get("thinking"), "name": given.get("tool_name")}
    return message | {key: value for key, value in renamed.items() if value}


def _content(text: Any, images: Any, field: str) -> Content:
    if not isinstance(text, str):
        raise invalid(field, "give the content as a string")
    if not isinstance(images, list | None):
        raise invalid(field, "give the images as a list")
    try:
        # Ollama's decoder passes over the line breaks that `base64` writes.
        files = [base64.b64decode("".join(image.split()), validate=True) for image in images or ()]
    except (ValueError, AttributeError):
        raise invalid(field, "give each image as its file's content, in base64") from None
    parts: list[Part] = [*map(ImagePart, files), TextPart(text)]
    return Content.of(parts)


class _OllamaPooling(PoolingBody):
    @classmethod
    def _translate(cls, values: Json) -> None:
        # The other options are checked as in a chat. Those of sampling cannot change a vector.
        _drop_context_size(values)
        translate_options({"options": values.pop("options", None)})


class OllamaEmbed(_OllamaPooling):
    input: str | _Texts
    truncate: StrictBool | None = Field(default=None, description="Unless it is false, a text is cut to the context.")
    dimensions: StrictInt | None = None

    def pooling_request(self, task: Task) -> PoolingRequest:
        texts = [self.input] if isinstance(self.input, str) else self.input
        return PoolingRequest(texts, None, self.dimensions, None if self.truncate is False else -1, normalize=True)

    def reply(self, vectors: Vectors, record: RequestRecord) -> Json:
        return {
            "model": self.model or record.model,
            "embeddings": vectors.tolist(),
            "total_duration": nanoseconds(record.seconds),
            "prompt_eval_count": record.prompt_tokens,
        }


class OllamaEmbeddings(_OllamaPooling):
    prompt: str

    def pooling_request(self, task: Task) -> PoolingRequest:
        return PoolingRequest([self.prompt], name="prompt", normalize=False)

    def reply(self, vectors: Vectors, record: RequestRecord) -> Json:
        return {"embedding": vectors[0].tolist()}


class OllamaShow(Body):
    name: str | None = Field(default=None, description="As model.")

    def model_post_init(self, _: Any) -> None:
        # Ollama's own command sends both, and leaves one empty.
        self.model = self.model or None
        self.name = self.name or None
        self.model = self._value_of_synonyms("model", "name")
