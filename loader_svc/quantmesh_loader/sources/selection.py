"""Chooses a model's weight files among those of a folder or a Hub repository, by their names."""

import re
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from quantmesh_loader.settings import Settings
from quantmesh_loader.sources import companions
from quantmesh_protos.errors import InvalidArgumentError, NotFoundError

_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf")
# For each `load_format`: its usual file, and the names of any others that may hold weights.
_LAYOUTS = {
    "safetensors": ("model.safetensors", r"[^/.][^/]*\.safetensors"),
    "pt": ("pytorch_model.bin", r"(pytorch|gptq)_model[^/]*\.bin"),
}


def choose(
    model: str, files: Sequence[str], tag: str | None, load_format: str, fetch: Callable[[str], Path]
) -> list[str]:
    """Returns the weight files in order, then their index if they have one. `fetch` makes a file readable."""
    may_be_folder = tag is None and load_format != "gguf" and "config.json" in files
    if may_be_folder and (found := _choose_tensors(model, files, load_format, fetch)):
        _refuse_adapter(model, files)
        return found
    may_be_gguf = load_format in ("auto", "gguf")
    if may_be_gguf and any(map(_is_gguf, files)):
        return parts_of(model, _choose_gguf(model, files, tag), files)
    if tag or load_format == "gguf":
        raise NotFoundError(f"{model} has no .gguf file" if may_be_gguf else f"load_format: {model} names a .gguf file")
    _refuse_adapter(model, files)
    if "config.json" not in files:
        raise InvalidArgumentError(f"{model} has no config.json; give a model's folder or a .gguf file")
    wanted = {"auto": ".safetensors or .bin", "safetensors": ".safetensors", "pt": ".bin"}[load_format]
    raise NotFoundError(f"{model} has no {wanted} file")


def choose_adapter(name: str, files: Sequence[str], tag: str | None) -> list[str]:
    """Returns an adapter's weight file, and then its config if it has one."""
    weights = [file for file in ("adapter_model.safetensors", "adapter_model.bin") if file in files]
    if weights and "adapter_config.json" in files and not tag:
        return [weights[0], "adapter_config.json"]
    if any(map(_is_gguf, files)):
        return [_choose_gguf(name, files, tag)]
    raise NotFoundError(f"{name} is no adapter: it needs adapter_config.json and adapter_model.safetensors, or a .gguf")


def may_hold_weights(file: str) -> bool:
    """Says whether a file is one of a checkpoint's weight files, or their index."""
    return any(re.fullmatch(pattern, file.removesuffix(".index.json")) for _, pattern in _LAYOUTS.values())


def parts_of(model: str, file: str, files: Collection[str]) -> list[str]:
    """Lists every part of a split GGUF file, from the name of any one."""
    match = _PART.fullmatch(file)
    if not match:
        return [file]
    stem, _, count = match.groups()
    parts = [f"{stem}-{number:05}-of-{count}.gguf" for number in range(1, int(count) + 1)] or [file]
    for number, part in enumerate(parts, start=1):
        if part not in files:
            raise NotFoundError(f"{model}: part {number} of {len(parts)}, {part}, is missing; download it too")
    return parts


def _choose_tensors(model: str, files: Sequence[str], load_format: str, fetch: Callable[[str], Path]) -> list[str]:
    for kind, (usual, pattern) in _LAYOUTS.items():
        if load_format not in ("auto", kind):
            continue
        if usual in files:
            return [usual]
        if (index := f"{usual}.index.json") in files:
            return [*_files_in_index(model, files, Settings.from_json(fetch(index))), index]
        if found := [file for file in files if re.fullmatch(pattern, file)]:
            return found
    return []


def _refuse_adapter(model: str, files: Sequence[str]) -> None:
    """Refuses an adapter, which transformers would apply to the weights beside it."""
    if "adapter_config.json" in files:
        raise InvalidArgumentError(
            f"{model} has an adapter, adapter_config.json; give it in --lora-modules, with a base that lacks that "
            "file, or merge it into the weights with PEFT's merge_and_unload()"
        )


def _files_in_index(model: str, files: Sequence[str], index: Settings) -> list[str]:
    listed = sorted({str(name) for name in index.get("weight_map", dict).values()})
    for name in listed:
        if name not in files:
            raise NotFoundError(f"{model}: {name} is missing, though {index.origin} lists it; download it again")
    if not listed:
        raise index.error("it lists no files")
    return listed


def gguf_models(files: Sequence[str]) -> dict[str, str]:
    """Gives the first file of each GGUF model, by its name without the part's number and the suffix."""
    stems: dict[str, str] = {}
    for file in sorted(files):
        if _is_gguf(file) and not companions.kind_by_name(file):
            stems.setdefault(gguf_stem(file), file)
    return stems


def gguf_stem(file: str) -> str:
    match = _PART.fullmatch(file)
    return match[1] if match else file.removesuffix(".gguf")


def _is_gguf(file: str) -> bool:
    return file.endswith(".gguf") and not companions.is_hidden(file)


def stems_matching(tag: str, stems: Collection[str]) -> list[str]:
    """A whole name wins over an ending, and an ending over a part of a name. Q4_K is no part of Q4_K_M."""
    wanted = re.escape(tag.removesuffix(".gguf"))
    for pattern in (rf"(^|/){wanted}$", rf"[/.-]{wanted}$", rf"(^|[/._-]){wanted}($|[/.-])"):
        if matches := [stem for stem in stems if re.search(pattern, stem, re.IGNORECASE)]:
            return matches
    return []


def _choose_gguf(model: str, files: Sequence[str], tag: str | None) -> str:
    stems = gguf_models(files)
    if not stems:
        others = (f"{file} is {companions.kind_by_name(file)}" for file in files if _is_gguf(file))
        raise NotFoundError(f"{model} has no model among its .gguf files: {', '.join(others):.500}")
    found = stems_matching(tag, stems) if tag else list(stems)
    if tag == "latest" and not found:
        # llama.cpp and Ollama read this tag in the same way.
        has_usual_type = any("Q4_K_M" in stem.upper() for stem in stems)
        return _choose_gguf(model, files, "Q4_K_M" if has_usual_type else None)
    if len(found) == 1:
        return stems[found[0]]
    choices = ", ".join(f"{stem}.gguf" if stems[stem] == f"{stem}.gguf" else stem for stem in found or stems)
    way_out = "name one of its files" if Path(model).is_dir() else "name one after the colon, as in owner/repo:Q4_K_M"
    if found:
        raise InvalidArgumentError(f"{model} is ambiguous; {way_out}: {choices}")
    raise NotFoundError(f"{model} matches no model file; {way_out}: {choices}")
