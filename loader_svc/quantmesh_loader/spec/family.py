"""What a module in `families/` says of its family."""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from quantmesh_loader.settings import Settings
from quantmesh_loader.spec.names import GGUF_NAMES, HF_NAMES, Names
from quantmesh_loader.spec.tensor_spec import Shape, TensorSpec
from quantmesh_protos.v1.model_pb2 import ModelSpec

if TYPE_CHECKING:
    from quantmesh_loader.checkpoint import Tensor

T = TypeVar("T")
# Runs of roles whose rows a module holds group by group, and not role by role. Each says how many groups a layer has.
Interleaving = Mapping[tuple[str, ...], Callable[[ModelSpec.Layer], int]]
# Turns a stored tensor into the one that model.proto means.
Adjust = Callable[[ModelSpec, TensorSpec, "Tensor"], "Tensor"]
# Gives the shape in which a tensor is stored, where `Adjust` changes that.
StoredShape = Callable[[ModelSpec, TensorSpec], Shape]
Transposed = Literal["never", "sometimes", "always"]
# The keys of config.json that give roles a bias.
BIAS_FLAGS = {"attention_bias": ("query", "key", "value", "output"), "mlp_bias": ("gate", "up", "down")}


def _own_shape(model: ModelSpec, spec: TensorSpec) -> Shape:
    return spec.shape


def _as_stored(model: ModelSpec, spec: TensorSpec, tensor: "Tensor") -> "Tensor":
    return tensor


@dataclass(frozen=True)
class Gguf:
    """How a GGUF file holds a family. Its functions get the metadata under the architecture's name."""

    architecture: str  # general.architecture
    # Gives the keys of config.json that are this family's own. The reader has the usual sizes and RoPE.
    read_config: Callable[[Settings], Mapping[str, Any]] = lambda _: {}
    # Gives the keys that only show in which tensors there are. It gets their names without "blk.N.", and their counts.
    read_tensors: Callable[[Counter[str]], Mapping[str, Any]] = lambda _: {}
    also_named: tuple[str, ...] = ()  # further values of general.architecture
    # Where several families share an architecture, one that recognizes the file goes before one that has no test.
    recognizes: Callable[[Settings], bool] | None = None
    names: Names = field(default_factory=lambda: GGUF_NAMES)
    written_as: Mapping[str, int] = field(default_factory=dict)  # which of a role's names to export, if not the first
    epsilon_keys: tuple[str, str] = ("attention.layer_norm_rms_epsilon", "rms_norm_eps")  # here, and in config.json
    interleaved_rope: bool = False  # the rows of queries and keys are reordered, to rotate the pairs (2i, 2i + 1)
    interleaving: Interleaving = field(default_factory=dict)
    adjust: Adjust = _as_stored
    stored_shape: StoredShape = _own_shape
    # Older converters wrote some modules as safetensors hold them. Each is known by the last part of its name, and
    # has its own values for the three fields above.
    older_modules: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)

    def for_module(self, module: str) -> "Gguf":
        changes = self.older_modules.get(module.rpartition(".")[2])
        return replace(self, **changes) if changes else self


@dataclass(frozen=True)
class Family:
    """A family of models: its config, its tensors' names, and its form in GGUF."""

    model_type: str  # in config.json
    class_name: str  # in transformers
    describe: Callable[[Settings], ModelSpec]  # from a config that has the defaults under it
    gguf: Gguf | None
    defaults: Mapping[str, Any] = field(default_factory=dict)  # what config.json may leave out
    names: Names = field(default_factory=lambda: HF_NAMES)  # in safetensors
    biased: tuple[str, ...] = ()  # the roles that always have a bias
    bias_flags: Mapping[str, tuple[str, ...]] = field(default_factory=lambda: BIAS_FLAGS)
    has_bias_flags: bool = False  # its class in transformers obeys `attention_bias` and `mlp_bias`
    norm_offset: float = 0  # added to each norm's weight as safetensors hold it
    overflows_float16: bool = False  # its activations can, so `dtype="auto"` gives bfloat16 instead
    wrappers: tuple[str, ...] = ()  # the model types of multimodal checkpoints that have it as their `text_config`
    adapt_config: Callable[[Settings], Settings] = lambda config: config  # from config.json, if its keys are unusual
    exported_as: "Family | None" = None  # if transformers has no class that generates text for this one
    transposed_experts: Transposed = "never"  # its stacked experts were published as `[expert, in, out]`
    interleaving: Interleaving = field(default_factory=dict)  # in safetensors
    adjust: Adjust = _as_stored  # likewise
    stored_shape: StoredShape = _own_shape  # likewise
    interleaved_rope: Callable[[Settings], bool] = lambda _: False  # likewise, given the config
    # Given the config, a pattern for the start of the names of tensors that change no answer, such as a draft head's.
    unused_tensors: Callable[[Settings], str] = lambda _: ""
    exports: bool = True  # `quantmesh export` can write it in the layout of transformers
    converts_for_vllm: bool = False  # otherwise vLLM reads its checkpoints itself
    is_encoder: bool = False

    def for_module(self, module: str) -> "Family":
        """Gives the form in which one module is stored. Unlike in GGUF, that is the same for all."""
        return self

    def make_spec(self, config: Settings) -> ModelSpec:
        """Reads a config, which is in the words of config.json even if it came from GGUF."""
        is_two_way = config.values.get("use_bidirectional_attention") not in (None, False, "vision")
        if (is_two_way or not config.get("is_causal", bool, True)) and not self.is_encoder:
            raise config.error("this is an encoder with bidirectional attention, which only BERT's families support")
        spec = self.describe(config.over(self.defaults))
        spec.architecture = self.model_type
        return spec

    def used(self, config: Settings, stored: Mapping[str, T]) -> dict[str, T]:
        """Leaves out the tensors that change no answer."""
        pattern = self.unused_tensors(config.over(self.defaults))
        return {name: each for name, each in stored.items() if not (pattern and re.match(pattern, name))}
