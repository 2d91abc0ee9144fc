"""Every option, declared once. The command line, the RPCs and `LLM()` derive from these classes."""

import json
import os
import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, StringConstraints

from quantmesh_protos import limits
from quantmesh_protos.api_keys import check_key, parse_keys
from quantmesh_protos.errors import invalid
from quantmesh_protos.kwargs import parse_kwargs
from quantmesh_protos.parser_names import REASONING_PARSERS, TOOL_CALL_PARSERS
from quantmesh_protos.speculation import SpeculativeConfig, parse_speculative_config
from quantmesh_protos.validation import Checked

# The gRPC API has this address under the default `MeshOptions`.
DEFAULT_ADDRESS = "127.0.0.1:50051"
MAX_REPLICAS = 1024
# These options of a deployment can change while it runs.
SCALING_OPTIONS = ("replicas", "min_replicas", "max_replicas", "idle_timeout", "placement_timeout")
# These options hold settings, and as text each may name a file of them.
SETTINGS_OPTIONS = (
    "quant_kwargs",
    "engine_kwargs",
    "speculative_config",
    "override_generation_config",
    "default_chat_template_kwargs",
)
# The loader or the controller needs these arguments of vLLM too, so they may not be hidden in `engine_kwargs`.
_NOT_ENGINE_KWARGS = frozenset(
    ("model", "revision", "tokenizer", "dtype", "load_format", "tensor_parallel_size", "trust_remote_code")
)


def _path_to_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


_TextOrPath = Annotated[str, BeforeValidator(_path_to_text)]
_NonEmpty = Annotated[_TextOrPath, StringConstraints(min_length=1)]


def _one_of(parsers: frozenset[str]) -> AfterValidator:
    choices = ["auto", "none", *sorted(parsers)]

    def check(name: str) -> str:
        if name not in choices:
            raise ValueError(f"give one of {', '.join(choices)}")
        return name

    return AfterValidator(check)


class _RemoteCodeOption(Checked):
    trust_remote_code: bool = Field(default=False, description="Run the checkpoint's own config and tokenizer classes.")


class SourceOptions(_RemoteCodeOption):
    """Which files a model is read from."""

    model: _TextOrPath = Field(min_length=1, description="A .gguf file, a folder or a Hugging Face Hub id.")
    revision: str | None = Field(default=None, description="A branch, tag or commit of a Hub model.")
    load_format: Literal["auto", "gguf", "safetensors", "pt"] = Field(
        default="auto", description="Which files to read, where a model has several kinds."
    )


class WeightOptions(Checked):
    """What is done to the weights on the way in. All of these are in the key of a store entry."""

    quantization: str | None = Field(
        default=None,
        description="Quantize at load: auto, int8, int4, rtn, fp8 or deepspeedfp. A checkpoint's own is detected.",
    )
    quant_kwargs: Annotated[
        dict[str, Any] | None, BeforeValidator(lambda given: parse_kwargs("quant_kwargs", given))
    ] = Field(
        default=None, description="Overrides the quantization settings: JSON, key=value pairs, or a JSON or YAML file."
    )
    dtype: Literal["auto", "float16", "bfloat16", "float32"] = Field(
        default="auto",
        description="The type of dense weights, and the KV cache's default. auto: as stored, unless float16 overflows.",
    )

    @property
    def is_auto(self) -> bool:
        return (self.quantization or "").lower() == "auto"

    @property
    def calibration(self) -> Any:
        return (self.quant_kwargs or {}).get("calibration")


def _parse_generation_config(given: Any) -> dict[str, Any] | None:
    config = parse_kwargs("override_generation_config", given)
    if config:
        # The command line starts sooner without the messages that this imports.
        from quantmesh_protos.sampling import read_overrides

        read_overrides(config)
    return config


def _parse_template_kwargs(given: Any) -> dict[str, Any] | None:
    variables = parse_kwargs("default_chat_template_kwargs", given)
    if variables and variables.keys() & {"messages", "tools", "add_generation_prompt"}:
        raise ValueError("give variables other than messages, tools and add_generation_prompt")
    return variables


class TextOptions(_RemoteCodeOption):
    """What replaces a model's own tokenizer, template and defaults, and how its replies are read."""

    tokenizer: _TextOrPath | None = Field(
        default=None,
        description="A tokenizer.json, folder, .gguf file or Hub id to use in place of the model's tokenizer.",
    )
    chat_template: _TextOrPath | None = Field(
        default=None, description="A Jinja chat template, or a file that holds one."
    )
    parse_special_tokens: bool = Field(
        default=False, description="Read the spelling of a special token in a chat's messages as that token."
    )
    reasoning_parser: Annotated[str, BeforeValidator(lambda name: name or "auto"), _one_of(REASONING_PARSERS)] = Field(
        default="auto", description="The format of thoughts: auto, none or a format's name."
    )
    tool_call_parser: Annotated[str, _one_of(TOOL_CALL_PARSERS)] = Field(
        default="auto", description="The format of tool calls: auto, none or a format's name."
    )
    override_generation_config: Annotated[dict[str, Any] | None, BeforeValidator(_parse_generation_config)] = Field(
        default=None,
        description="Defaults of sampling, with the keys of generation_config.json, in the forms of --quant-kwargs.",
    )
    default_chat_template_kwargs: Annotated[dict[str, Any] | None, BeforeValidator(_parse_template_kwargs)] = Field(
        default=None, description="Variables for the chat template, such as enable_thinking. A request's own win."
    )
    default_system_prompt: str | None = Field(
        default=None, description="The system message of a chat that does not begin with one."
    )


def _parse_words(value: Any) -> Any:
    """Reads a list that is written as JSON, or with commas or spaces between its items."""
    if not isinstance(value, str):
        return value
    return json.loads(value) if value.lstrip().startswith("[") else value.replace(",", " ").split()


def _parse_domains(value: Any) -> Any:
    """Reads a list of which each item may name several, as a repeated flag gives it."""
    if isinstance(value, list | tuple) and all(isinstance(item, str) for item in value):
        return [word for item in value for word in _parse_words(item)]
    return _parse_words(value)


def _parse_media_limits(given: Any) -> dict[str, Any] | None:
    """Reads vLLM's forms. Only images are served, so the limits on video and audio are always kept."""
    counts = parse_kwargs("limit_mm_per_prompt", given)
    for kind, count in (counts or {}).items():
        if kind not in ("image", "video", "audio") or type(count) is not int or not 0 <= count < 2**31:
            raise ValueError("give a count for each kind of media, as in image=4")
    return counts


def _check_domain(domain: str) -> str:
    if not re.fullmatch(r"[\w.-]+|[\da-fA-F]*:[\da-fA-F]*:[\da-fA-F:.]*", domain):
        raise ValueError("give whole host names, with no scheme, port or wildcard")
    return domain.lower()


class ImageOptions(Checked):
    """Whether a model takes images, and which."""

    mmproj: _NonEmpty | None = Field(
        default=None, description="The projector with which a GGUF model sees. Default: the one beside its file."
    )
    limit_mm_per_prompt: Annotated[dict[str, int] | None, BeforeValidator(_parse_media_limits)] = Field(
        default=None, description="The most images in a request, as image=N. With 0, the vision tower is not loaded."
    )
    image_max_tokens: int | None = Field(
        default=None, ge=1, le=1 << 16, description="The most tokens for one image. Default: the model's own bound."
    )
    allowed_media_domains: Annotated[
        tuple[Annotated[str, AfterValidator(_check_domain)], ...] | None, BeforeValidator(_parse_domains)
    ] = Field(
        default=None,
        description="The hosts that images may be fetched from, with commas between them. Default: only data: URLs.",
    )

    @property
    def max_images(self) -> int:
        return (self.limit_mm_per_prompt or {}).get("image", limits.IMAGES)


def _parse_names(value: Any) -> Any:
    """Reads one name or several, which may also be written as JSON. One alone stays a string."""
    if isinstance(value, list | tuple) and len(value) == 1:
        [value] = value
    if isinstance(value, str) and value.startswith('["'):
        value = json.loads(value)
    if value is None:
        return None
    names = list(value) if isinstance(value, list | tuple) else [value]
    if not all(isinstance(name, str) and name for name in names) or len(set(names)) < len(names):
        raise ValueError("give a name, or a list of different names")
    return names if len(names) > 1 else next(iter(names), None)


class ModelOptions(ImageOptions, TextOptions, WeightOptions, SourceOptions):
    """The options of each stage of a load, and those that say how the model runs."""

    served_model_name: Annotated[str | list[str] | None, BeforeValidator(_parse_names)] = Field(
        default=None, description="The name that requests use, or several. Default: MODEL as typed."
    )
    activations: Literal["int8", "float"] = Field(
        default="int8", description="What quantized weights are multiplied by. float is more exact, and slower."
    )
    kv_cache_dtype: Literal["auto", "float16", "bfloat16", "float32", "int16", "int8"] = Field(
        default="auto",
        description="The type of stored keys and values. auto: the model's dtype, or on x86 the faster int16.",
    )
    kv_cache_memory_bytes: int | None = Field(
        default=None,
        gt=0,
        description="The most memory for the KV cache. Default on a CPU: up to half of what is available.",
    )
    max_model_len: int | None = Field(
        default=None, ge=2, description="The most tokens of prompt and output together. Default: the model's context."
    )
    max_num_seqs: int = Field(default=64, ge=1, le=4096, description="The most requests that run at once; others wait.")
    enable_prefix_caching: bool = Field(default=True, description="Reuse the KV cache of a prompt's known beginning.")
    device: Literal["auto", "cpu", "cuda"] = Field(
        default="auto", description="cuda also stands for AMD's GPUs. auto: cuda if there is a GPU."
    )
    gpu_memory_utilization: float = Field(
        default=0.9,
        gt=0,
        le=1,
        description="This model's share of a GPU's memory. Its KV cache gets what the rest of it leaves.",
    )
    engine: Literal["native", "vllm"] = Field(default="native", description="What runs the model in each replica.")
    engine_kwargs: Annotated[
        dict[str, Any] | None, BeforeValidator(lambda given: parse_kwargs("engine_kwargs", given))
    ] = Field(default=None, description="More arguments for vLLM's engine, in the forms that --quant-kwargs takes.")
    tensor_parallel_size: int = Field(default=1, ge=1, le=256, description="The ranks that each layer is split among.")
    pipeline_parallel_size: int = Field(
        default=1, ge=1, le=256, description="The stages that the layers are divided among. Each has its own ranks."
    )
    threads: int | None = Field(
        default=None, ge=1, le=1024, description="Compute threads of each rank. Default: its share of the node's cores."
    )
    speculative_config: Annotated[dict[str, Any] | None, BeforeValidator(parse_speculative_config)] = Field(
        default=None,
        description="How tokens are guessed ahead, in the forms that --quant-kwargs takes. "
        "method: auto, none, ngram, draft_model or mtp; model; num_speculative_tokens.",
    )

    def model_post_init(self, _: Any) -> None:
        # The options go to the loader as JSON, which cannot carry the undecodable bytes of a command line.
        for name, value in self:
            try:
                json.dumps(value, ensure_ascii=False).encode()
            except UnicodeEncodeError:
                raise invalid(name, f"{value!a:.80} is not valid Unicode; write it in UTF-8") from None
        if self.engine_kwargs and self.engine != "vllm":
            raise invalid("engine_kwargs", "these are vLLM's arguments; add --engine vllm")
        for key in _NOT_ENGINE_KWARGS & (self.engine_kwargs or {}).keys():
            raise invalid("engine_kwargs", f"give {key} as an option of its own")
        if self.speculation.is_demanded and self.engine == "vllm":
            raise invalid("speculative_config", "this is the native engine's; give vLLM's in --engine-kwargs")
        if self.pipeline_parallel_size > 1 and self.engine == "vllm":
            raise invalid("pipeline_parallel_size", "stages need the native engine; leave out --engine vllm")
        if self.mmproj and (self.engine == "vllm" or not self.max_images):
            raise invalid("mmproj", "with --engine vllm or a limit of 0 images it would not be used; leave it out")

    @property
    def world_size(self) -> int:
        """The ranks of a replica. They are numbered stage by stage."""
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def workers(self) -> int:
        """The processes that quantmesh starts for a replica. vLLM starts its further ranks itself."""
        return 1 if self.engine == "vllm" else self.world_size

    @property
    def speculation(self) -> SpeculativeConfig:
        return SpeculativeConfig(**self.speculative_config or {})

    @property
    def names(self) -> list[str]:
        given = self.served_model_name or self.model
        return [given] if isinstance(given, str) else given

    @property
    def name(self) -> str:
        """Its first name, which replies, metrics and the log use."""
        return self.names[0]

    @property
    def aliases(self) -> list[str]:
        return self.names[1:]


def _parse_adapters(value: Any) -> Any:
    """Reads vLLM's forms too: NAME=PATH, or an object with a name and a path, alone or in a list."""
    if not isinstance(value, str | list | tuple):
        return value or None
    items = [value] if isinstance(value, str) else value
    paths = {}
    for item in items:
        name, path = _parse_adapter(item)
        if not name or not path or name in paths:
            raise ValueError("give NAME=PATH for each adapter, with a name of its own")
        paths[name] = path
    return paths or None


def _parse_adapter(item: Any) -> tuple[str, Any]:
    """Returns an adapter's name and path. Both are empty if the item has no known form."""
    if isinstance(item, str) and item.startswith("{"):
        item = json.loads(item)
    if isinstance(item, str):
        name, _, path = item.partition("=")
        return name, path
    if isinstance(item, dict) and item.keys() <= {"name", "path", "base_model_name"}:
        return str(item.get("name", "")), item.get("path", "")
    return "", ""


class DeployOptions(ModelOptions):
    """A model in a mesh."""

    replicas: int = Field(default=1, ge=1, le=MAX_REPLICAS, description="Copies of the model, which share its weights.")
    placement_timeout: float = Field(
        default=120, gt=0, description="The seconds to wait for a cluster to have room for a new replica."
    )
    min_replicas: int | None = Field(
        default=None,
        ge=0,
        le=MAX_REPLICAS,
        description="The fewest replicas when their number follows the demand. 0 lets an idle model sleep.",
    )
    max_replicas: int | None = Field(
        default=None, ge=1, le=MAX_REPLICAS, description="The most replicas when their number follows the demand."
    )
    idle_timeout: float = Field(
        default=300, gt=0, description="The seconds for which a replica must be unneeded before it goes."
    )
    lora_modules: Annotated[dict[_NonEmpty, _NonEmpty] | None, BeforeValidator(_parse_adapters)] = Field(
        default=None,
        description="LoRA adapters, each as NAME=PATH: a PEFT folder, a GGUF file or a Hub id. Requests name one as "
        "their model.",
    )

    def model_post_init(self, context: Any) -> None:
        super().model_post_init(context)
        least, most = self.replica_range
        if least > most:
            raise invalid("max_replicas", f"it is below the {least} replicas that are asked for")
        if self.replicas != 1 and not least <= self.replicas <= most:
            raise invalid("replicas", f"the number to start with should be from {least} to {most}")

    @property
    def replica_range(self) -> tuple[int, int]:
        """The fewest and the most replicas. `replicas` stands in for a bound that is not given."""
        least = self.replicas if self.min_replicas is None else self.min_replicas
        return least, self.max_replicas or max(least, self.replicas)

    @property
    def autoscales(self) -> bool:
        return self.min_replicas is not None or self.max_replicas is not None

    @property
    def may_sleep(self) -> bool:
        return self.min_replicas == 0

    def for_model(self) -> ModelOptions:
        return self.only(ModelOptions)


def _check_folder(path: str) -> str:
    if os.path.exists(path) and not os.path.isdir(path):
        raise ValueError("give a folder")
    return path


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))


# The service that opens the path may have another working folder.
_AbsolutePath = Annotated[_NonEmpty, AfterValidator(_absolute)]


class StoreOptions(Checked):
    """Where a node keeps the weights and the prompts that outlive its workers, and how much of them."""

    store: _TextOrPath | None = Field(
        default=None, description="The shard store's folder. Default: one under /dev/shm."
    )
    store_max_bytes: int | None = Field(
        default=None, gt=0, description="Unused entries are evicted to stay within this. Default: the free space."
    )
    prefix_cache_dir: _AbsolutePath | None = Field(
        default=None, description="A folder for the prefix cache. On a disk, it survives a reboot. Default: the store."
    )
    prefix_cache_max_bytes: int | None = Field(
        default=None,
        ge=0,
        description="The most that a node's prefix cache may take. 0 keeps nothing outside the workers. "
        "Default: a quarter of the free space.",
    )

    @property
    def store_path(self) -> str | None:
        """The store's absolute path on this machine. `store` stays as typed, since each node expands `~` itself."""
        return self.store and _absolute(self.store)


class MeshOptions(StoreOptions):
    """The options of a whole mesh: its ports, its store and who may use it."""

    host: str = Field(default="127.0.0.1", min_length=1, description="The address that both public ports listen on.")
    port: int = Field(default=8000, ge=0, le=65535, description="The port of the OpenAI API. 0 picks a free one.")
    grpc_port: int = Field(default=50051, ge=0, le=65535, description="The port of the gRPC API. 0 picks a free one.")
    ray_address: str | None = Field(default=None, description="A running Ray cluster to use: HOST:PORT, or auto.")
    api_key: Annotated[dict[str, str] | None, BeforeValidator(parse_keys)] = Field(
        default=None,
        repr=False,
        description='The key that REST and gRPC requests must bear, or several, or {"LABEL": "KEY", ...}.',
    )
    admin_key: Annotated[str, BeforeValidator(lambda key: check_key(key, "admin_key"))] | None = Field(
        default=None, repr=False, description="The key that Admin calls must bear, except the owner's own commands."
    )
    model_root: Annotated[_AbsolutePath, AfterValidator(_check_folder)] | None = Field(
        default=None, description="The folder that holds every local file which an Admin call may load."
    )
    ssl_certfile: _AbsolutePath | None = Field(
        default=None, description="A PEM certificate chain: both ports then use TLS."
    )
    ssl_keyfile: _AbsolutePath | None = Field(
        default=None, description="Its private key. Default: in the certificate's file."
    )
    allowed_origins: Annotated[tuple[str, ...] | None, BeforeValidator(_parse_words)] = Field(
        default=None, description="The origins of web pages that may call the API, with commas between them, or *."
    )
    max_queue_length: int = Field(
        default=2048, ge=1, description="The most outputs that a gateway has waiting or running. More get a 429."
    )
