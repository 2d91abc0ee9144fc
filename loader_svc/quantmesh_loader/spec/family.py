"""The classes with which a module in `families/` describes its family, in safetensors and in GGUF."""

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
    from quantmesh_loader.checkpoint import StoredArray, Tensor

T = TypeVar("T")
# A fused module may hold its rows group by group (q0 g0 q1 g1), and not role by role (q0 q1 g0 g1). Each key is such a
# run of roles, and its function counts the groups in a layer.
Interleaving = Mapping[tuple[str, ...], Callable[[ModelSpec.Layer], int]]
# Such a function turns a stored tensor into the one that model.proto defines.
Adjust = Callable[[ModelSpec, TensorSpec, "Tensor"], "Tensor"]
# Such a function gives the shape in which a tensor is stored, for tensors whose shape an `Adjust` changes.
StoredShape = Callable[[ModelSpec, TensorSpec], Shape]
Transposed = Literal["never", "sometimes", "always"]
# When one of these keys of config.json is true, the listed roles have a bias.
BIAS_FLAGS = {"attention_bias": ("query", "key", "value", "output"), "mlp_bias": ("gate", "up", "down")}


def _unchanged_shape(model: ModelSpec, spec: TensorSpec) -> Shape:
    return spec.shape


def _unchanged_tensor(model: ModelSpec, spec: TensorSpec, tensor: "Tensor") -> "Tensor":
    return tensor


@dataclass(frozen=True)
class Gguf:
    """Describes how a GGUF file holds a family. Its functions get the metadata without the architecture's prefix.

    Attributes:
        architecture: The value of `general.architecture`.
        read_config: Gives the family's special keys of config.json. The reader handles the usual sizes and RoPE.
        read_tensors: Gives the keys of config.json that show only in which tensors exist. It gets a count of the
            tensors' names, without their "blk.N.".
        also_named: Further values of `general.architecture`.
        recognizes: Tells families of one architecture apart. A family that recognizes a file is preferred to a family
            without this test.
        names: The modules that may hold each role.
        written_as: For a role with several names, the index of the one to export, if that is not the first.
        epsilon_keys: The key of the norms' epsilon in GGUF, and its key in config.json.
        interleaved_rope: The rows of queries and keys are ordered so that RoPE rotates the pairs (2i, 2i + 1).
        older_modules: Older converters wrote some modules as safetensors hold them. Each key is the last part of such
            a module's name, and its value overrides `interleaving`, `adjust` or `stored_shape`.
        adapt_tensors: Rewrites a file's tensors by name, before anything else looks at them.
    """

    architecture: str
    read_config: Callable[[Settings], Mapping[str, Any]] = lambda _: {}
    read_tensors: Callable[[Counter[str]], Mapping[str, Any]] = lambda _: {}
    also_named: tuple[str, ...] = ()
    recognizes: Callable[[Settings], bool] | None = None
    names: Names = field(default_factory=lambda: GGUF_NAMES)
    written_as: Mapping[str, int] = field(default_factory=dict)
    epsilon_keys: tuple[str, str] = ("attention.layer_norm_rms_epsilon", "rms_norm_eps")
    interleaved_rope: bool = False
    interleaving: Interleaving = field(default_factory=dict)
    adjust: Adjust = _unchanged_tensor
    stored_shape: StoredShape = _unchanged_shape
    older_modules: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    adapt_tensors: Callable[[Settings, dict[str, "Tensor"]], dict[str, "Tensor"]] = lambda _, tensors: tensors

    def for_module(self, module: str) -> "Gguf":
        """Gives the form in which one module is stored."""
        changes = self.older_modules.get(module.rpartition(".")[2])
        return replace(self, **changes) if changes else self


@dataclass(frozen=True)
class Family:
    """Describes a family of models. The fields about tensors apply to safetensors; `gguf` has those for GGUF.

    Attributes:
        model_type: The value of `model_type` in config.json.
        class_name: The model's class in transformers.
        describe: Builds the `ModelSpec` from a config in which `defaults` have been filled in.
        gguf: The family's form in GGUF, or None if it has no architecture of its own there.
        defaults: The values of keys that config.json may leave out.
        names: The modules that may hold each role.
        biased: The roles that always have a bias.
        bias_flags: The keys of config.json that give roles a bias.
        has_bias_flags: Its class in transformers obeys `attention_bias` and `mlp_bias`.
        norm_offset: This is added to each norm's stored weight.
        overflows_float16: Its activations can exceed float16's range, so `dtype="auto"` gives bfloat16 instead.
        wrappers: The model types of multimodal checkpoints that have this family as their `text_config`.
        adapt_config: Rewrites a config.json whose keys are unusual.
        adapt_arrays: Rewrites the arrays of a checkpoint whose names or types are unusual, given its config.
        exported_as: The family to export as, if transformers has no class that generates text for this one.
        transposed_experts: Whether its stacked experts were published as `[expert, in, out]`.
        interleaved_rope: Tells from the config whether RoPE rotates the pairs (2i, 2i + 1) of the stored rows.
        unused_tensors: Gives, for a config, a regular expression for the start of the names of tensors that change no
            answer, such as those of a prediction head.
        exports: `quantmesh export` can write it in the layout of transformers.
        converts_for_vllm: The loader converts its checkpoints for vLLM. Otherwise vLLM reads them itself.
        is_encoder: Its attention is bidirectional, and it generates no text.
    """

    model_type: str
    class_name: str
    describe: Callable[[Settings], ModelSpec]
    gguf: Gguf | None
    defaults: Mapping[str, Any] = field(default_factory=dict)
    names: Names = field(default_factory=lambda: HF_NAMES)
    biased: tuple[str, ...] = ()
    bias_flags: Mapping[str, tuple[str, ...]] = field(default_factory=lambda: BIAS_FLAGS)
    has_bias_flags: bool = False
    norm_offset: float = 0
    overflows_float16: bool = False
    wrappers: tuple[str, ...] = ()
    adapt_config: Callable[[Settings], Settings] = lambda config: config
    adapt_arrays: Callable[[Settings, dict[str, "StoredArray"]], dict[str, "StoredArray"]] = lambda _, arrays: arrays
    exported_as: "Family | None" = None
    transposed_experts: Transposed = "never"
    interleaving: Interleaving = field(default_factory=dict)
    adjust: Adjust = _unchanged_tensor
    stored_shape: StoredShape = _unchanged_shape
    interleaved_rope: Callable[[Settings], bool] = lambda _: False
    unused_tensors: Callable[[Settings], str] = lambda _: ""
    exports: bool = True
    converts_for_vllm: bool = False
    is_encoder: bool = False

    def for_module(self, module: str) -> "Family":
        """Gives the form in which one module is stored. Unlike in GGUF, that is the same for all."""
        return self

    def make_spec(self, config: Settings) -> ModelSpec:
        """Builds the spec from a config, which has the keys of config.json even if it came from GGUF."""
        is_bidirectional = config.values.get("use_bidirectional_attention") not in (None, False, "vision")
        if (is_bidirectional or not config.get("is_causal", bool, True)) and not self.is_encoder:
            raise config.error("this is an encoder with bidirectional attention, which only BERT's families support")
        spec = self.describe(config.over(self.defaults))
        spec.architecture = self.model_type
        return spec

    def used(self, config: Settings, stored: Mapping[str, T]) -> dict[str, T]:
        """Gives the stored tensors without those that change no answer."""
        pattern = self.unused_tensors(config.over(self.defaults))
        return {name: tensor for name, tensor in stored.items() if not (pattern and re.match(pattern, name))}
