"""A checkpoint of any origin in the words of transformers: its modules, its config and its tokenizer's files."""

import json
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from quantmesh_loader.checkpoint import Checkpoint, Tensor
from quantmesh_loader.spec.family import BIAS_FLAGS
from quantmesh_loader.spec.tensor_spec import TensorSpec
from quantmesh_loader.spec.tensors import head_spec
from quantmesh_protos.errors import QuantmeshError
from quantmesh_protos.sampling import write_defaults
from quantmesh_protos.v1.model_pb2 import TextSpec

_DROPPED_KEYS = (
    "auto_map",
    "quantmesh_dtype",
    "quantization_config",
    "compression_config",
    "torch_dtype",
    "transformers_version",
)


class Naming:
    """Gathers a checkpoint's tensors into modules. Unless `tied`, a tied embedding is also written as the head."""

    def __init__(self, checkpoint: Checkpoint, tied: bool) -> None:
        self.checkpoint = checkpoint
        self.family = checkpoint.family.exported_as or checkpoint.family
        self.tensors, self.specs = dict(checkpoint.tensors), list(checkpoint.tensor_specs)
        self._tied = tied and checkpoint.spec.tied_embedding
        if checkpoint.spec.tied_embedding and not tied:
            self.tensors["head"] = self.tensors["embedding"]
            self.specs.append(head_spec(checkpoint.spec))
        self._bias_flags, self._biased = self._plan_biases()
        self.modules: dict[str, list[TensorSpec]] = defaultdict(list)  # with the parts that make up the rows of each
        for spec in self.specs:
            self.modules[spec.modules(self.family.names)[0]].append(spec)

    def vectors(self, module: str) -> dict[str, list[Tensor]]:
        """The parts of a module's bias, and of a norm's weight."""
        parts, found = self.modules[module], {}
        if parts[0].kind == "norm":
            found["weight"] = [self.tensors[parts[0].name].plus(-self.family.norm_offset)]
        if parts[0].role in self._biased:
            found["bias"] = [self.tensors[part.bias_name] for part in parts]
        return found

    def config(self) -> dict[str, Any]:
        given, family = self.checkpoint.config, self.checkpoint.family
        if family.exported_as:  # whose defaults may differ
            given = given.over(family.defaults)
        config = {key: value for key, value in given.values.items() if key not in _DROPPED_KEYS}
        return {"pad_token_id": None, **config, **self._bias_flags} | {
            "model_type": self.family.model_type,
            "architectures": [self.family.class_name],
            "dtype": self.checkpoint.dtype,
            "tie_word_embeddings": self._tied,
        }

    def _plan_biases(self) -> tuple[dict[str, bool], set[str]]:
        """Decides which biases are written, and the config's flags for them.

        Biases of all zeros, which GPTQ's writers add, are left out.
        """
        stored = {spec.role for spec in self.specs if spec.bias_name in self.tensors}
        wanted = {n.role for n in self.specs if n.role in stored and self.tensors[n.bias_name].read_vector().any()}
        flags = {
            flag: bool(wanted & set(roles) or self.checkpoint.config.values.get(flag)) and stored >= set(roles)
            for flag, roles in BIAS_FLAGS.items()
            if self.family.has_bias_flags or self.checkpoint.config.values.get(flag)
        }
        biased = {*self.family.biased, *(role for flag in flags if flags[flag] for role in BIAS_FLAGS[flag])}
        if extra := wanted - biased:
            raise QuantmeshError(f"{self.family.class_name} has no place for the biases of {', '.join(sorted(extra))}")
        return flags, biased


def text_files(words: TextSpec) -> dict[str, str]:
    template: dict[str, Any] = {"chat_template": words.chat_template} if words.chat_template else {}
    if words.tool_template:
        named = {"default": words.chat_template, "tool_use": words.tool_template}
        template = {"chat_template": [{"name": name, "template": text} for name, text in named.items() if text]}
    config = {"tokenizer_class": "PreTrainedTokenizerFast", **dict(sorted(words.special_tokens.items())), **template}
    generation = {"eos_token_id": list(words.end_token_ids) or None} | write_defaults(words.sampling_defaults)
    if words.suppressed_token_ids:
        generation["suppress_tokens"] = list(words.suppressed_token_ids)
    return {
        "tokenizer.json": words.tokenizer_json,
        "tokenizer_config.json": as_json(config),
        "generation_config.json": as_json(generation),
    }


def as_json(values: Mapping[str, Any]) -> str:
    return json.dumps(values, indent=2) + "\n"
