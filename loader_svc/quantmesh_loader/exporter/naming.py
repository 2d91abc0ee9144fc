"""Describes a checkpoint of any origin as transformers would: its modules, its config and its tokenizer's files."""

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


class TransformersNaming:
    """Gathers a checkpoint's tensors into modules. Unless `tied`, a tied embedding is also written as the head."""

    def __init__(self, checkpoint: Checkpoint, tied: bool) -> None:
        self.checkpoint = checkpoint
        self.family = checkpoint.family.exported_as or checkpoint.family
        self.tensors = dict(checkpoint.tensors)
        self.specs = list(checkpoint.tensor_specs)
        self._tied = tied and checkpoint.spec.tied_embedding
        if checkpoint.spec.tied_embedding and not tied:
            self.tensors["head"] = self.tensors["embedding"]
            self.specs.append(head_spec(checkpoint.spec))
        self._bias_flags, self._biased_roles = self._plan_biases()
        # This maps each module to the tensors that make up its rows.
        self.modules: dict[str, list[TensorSpec]] = defaultdict(list)
        for spec in self.specs:
            self.modules[spec.modules(self.family.names)[0]].append(spec)

    def vectors(self, module: str) -> dict[str, list[Tensor]]:
        """Returns the parts of a module's bias, and of a norm's weight, by the parameter's name."""
        parts = self.modules[module]
        found = {}
        if parts[0].kind == "norm":
            found["weight"] = [self.tensors[parts[0].name].plus(-self.family.norm_offset)]
        if parts[0].role in self._biased_roles:
            found["bias"] = [self.tensors[part.bias_name] for part in parts]
        return found

    def config(self) -> dict[str, Any]:
        """Builds config.json, without its quantization section."""
        settings = self.checkpoint.config
        if self.checkpoint.family.exported_as:
            # The family that it is written as may have other defaults.
            settings = settings.over(self.checkpoint.family.defaults)
        config = {key: value for key, value in settings.values.items() if key not in _DROPPED_KEYS}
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
        with_bias = [spec for spec in self.specs if spec.bias_name in self.tensors]
        stored_roles = {spec.role for spec in with_bias}
        nonzero_roles = {spec.role for spec in with_bias if self.tensors[spec.bias_name].read_vector().any()}
        flags = {}
        written_roles = set(self.family.biased)
        for flag, roles in BIAS_FLAGS.items():
            is_declared = bool(self.checkpoint.config.values.get(flag))
            if self.family.has_bias_flags or is_declared:
                is_needed = is_declared or not nonzero_roles.isdisjoint(roles)
                flags[flag] = is_needed and stored_roles.issuperset(roles)
                if flags[flag]:
                    written_roles.update(roles)
        if lost := nonzero_roles - written_roles:
            raise QuantmeshError(f"{self.family.class_name} has no place for the biases of {', '.join(sorted(lost))}")
        return flags, written_roles


def text_files(text: TextSpec) -> dict[str, str]:
    """Returns the tokenizer's files and generation_config.json, by name."""
    config: dict[str, Any] = {"tokenizer_class": "PreTrainedTokenizerFast", **dict(sorted(text.special_tokens.items()))}
    if text.tool_template:
        templates = {"default": text.chat_template, "tool_use": text.tool_template}
        config["chat_template"] = [{"name": name, "template": source} for name, source in templates.items() if source]
    elif text.chat_template:
        config["chat_template"] = text.chat_template
    generation = {"eos_token_id": list(text.end_token_ids) or None} | write_defaults(text.sampling_defaults)
    if text.suppressed_token_ids:
        generation["suppress_tokens"] = list(text.suppressed_token_ids)
    return {
        "tokenizer.json": text.tokenizer_json,
        "tokenizer_config.json": as_json(config),
        "generation_config.json": as_json(generation),
    }


def as_json(values: Mapping[str, Any]) -> str:
    return json.dumps(values, indent=2) + "\n"
