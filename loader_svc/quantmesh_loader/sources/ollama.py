"""Reads the folder in which Ollama keeps its models. Nothing in it is changed.

manifests/HOST/NAMESPACE/MODEL/TAG    a JSON list of a model's layers, each with its kind and its digest
blobs/sha256-DIGEST                   a layer, such as a GGUF file or the JSON of a model's parameters
"""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quantmesh_loader.settings import Settings
from quantmesh_loader.sources import companions
from quantmesh_loader.sources.gguf_header import read_header
from quantmesh_protos.documents import read_text_file
from quantmesh_protos.errors import InvalidArgumentError

_DEFAULT_HOST = "registry.ollama.ai"
_DEFAULT_NAMESPACE = "library"
_LAYER_PREFIX = "application/vnd.ollama.image."
_READ_LAYERS = ("model", "projector", "params", "system")
# A Go template gives way to the GGUF file's own. A draft model only makes the same text come sooner.
_PASSED_LAYERS = ("template", "prompt", "license", "draft")
_REFUSED_LAYERS = {
    "adapter": "it has an adapter; deploy its base, and give the adapter in --lora-modules",
    "messages": "its Modelfile has MESSAGE lines; send those in each chat",
    "tensor": "its weights are in Ollama's own format of tensors; serve its Hugging Face checkpoint",
}


@dataclass(frozen=True)
class OllamaModel:
    weights: Path
    projector: Path | None
    parameters: dict[str, Any]
    system_prompt: str
    # This is the model's own context, or 0 if its file does not say.
    context: int
    generates: bool
    has_template: bool


def find_root(folder: Path) -> Path | None:
    """Gives Ollama's folder of models, if that is this folder or is directly in it."""
    candidates = (folder, folder / "models")
    return next((root for root in candidates if (root / "manifests").is_dir() and (root / "blobs").is_dir()), None)


def find_manifests(root: Path) -> dict[str, Path]:
    """Gives each manifest under the name that `ollama list` shows."""
    manifests = {}
    for path in sorted(root.glob("manifests/*/*/*/*")):
        host, namespace, model, tag = path.parts[-4:]
        if path.is_file() and not companions.is_hidden(tag):
            name = f"{host}/{namespace}/{model}:{tag}"
            name = name.removeprefix(f"{_DEFAULT_HOST}/{_DEFAULT_NAMESPACE}/").removeprefix(f"{_DEFAULT_HOST}/")
            manifests[name] = path
    return manifests


def read_model(root: Path, manifest: Path) -> OllamaModel:
    """Reads a manifest and its layers. It refuses a model that has anything which could not be honoured."""
    blobs = _blobs_by_kind(root, Settings.from_json(manifest))
    if "model" not in blobs:
        raise InvalidArgumentError("it has no weights on this machine, as one of Ollama's cloud models has none")
    metadata = read_header(blobs["model"], skip_vocabulary=True).metadata
    architecture = metadata.under(metadata.get("general.architecture", str))
    return OllamaModel(
        weights=blobs["model"],
        projector=blobs.get("projector"),
        parameters=dict(Settings.from_json(blobs["params"]).values) if "params" in blobs else {},
        system_prompt=read_text_file(blobs["system"]) if "system" in blobs else "",
        context=architecture.count("context_length", 0, least=0),
        generates=not architecture.values.get("pooling_type"),
        has_template="tokenizer.chat_template" in metadata,
    )


def _blobs_by_kind(root: Path, manifest: Settings) -> dict[str, Path]:
    blobs: dict[str, Path] = {}
    for given in manifest.get("layers", list, []):
        layer = Settings(manifest.origin, given if isinstance(given, dict) else {})
        kind = layer.get("mediaType", str).removeprefix(_LAYER_PREFIX)
        if kind in _PASSED_LAYERS:
            continue
        if kind not in _READ_LAYERS:
            raise InvalidArgumentError(_REFUSED_LAYERS.get(kind, f"it has a layer of the unknown kind {kind!r:.80}"))
        if kind in blobs:
            raise InvalidArgumentError(f"it has several layers of the kind {kind}")
        blobs[kind] = _blob(root, layer, kind)
    return blobs


def _blob(root: Path, layer: Settings, kind: str) -> Path:
    digest = re.fullmatch(r"sha256[:-]([0-9a-f]{64})", layer.get("digest", str))
    if not digest:
        raise layer.error(f"the digest of its {kind} is no SHA-256")
    path = root / "blobs" / f"sha256-{digest[1]}"
    if not path.is_file() or path.stat().st_size != layer.values.get("size"):
        raise InvalidArgumentError(f"its {kind}, {path}, is missing or incomplete; pull it again with Ollama")
    return path
