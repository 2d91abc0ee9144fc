"""Ollama's own dialect of GGUF. It is read only where the file says all that is needed, which Qwen3.5's does."""

from quantmesh_loader.checkpoint import Tensor
from quantmesh_loader.settings import Settings
from quantmesh_loader.spec.family import Gguf

_OWN_ARCHITECTURES = ("gptoss", "glm4moelite")
_TOWERS = ("v.", "a.", "mm.")
_REFUSAL = (
    "this file is in Ollama's own dialect of GGUF, whose metadata does not say all that is needed; "
    "use a GGUF file from the Hub"
)


def check_architecture(metadata: Settings) -> None:
    if metadata.get("general.architecture", str) in _OWN_ARCHITECTURES:
        raise metadata.error(_REFUSAL)


def translate(metadata: Settings, form: Gguf, stored: dict[str, Tensor]) -> tuple[str, ...]:
    """Edits `stored` into what llama.cpp's converter would have written, and returns notices for the user."""
    towers = [name for name in stored if name.startswith(_TOWERS)]
    time_biases = [name for name in stored if name.endswith(".ssm_dt")]
    if not towers and not time_biases:
        return ()
    order_key = f"{form.architecture}.ssm.v_head_reordered"
    if not form.architecture.startswith("qwen35") or not metadata.get(order_key, bool, False):
        raise metadata.error(_REFUSAL)
    for name in time_biases:
        stored[f"{name}.bias"] = stored.pop(name)
    for name in towers:
        del stored[name]
    return ("The vision tower in Ollama's file is not read; images need an mmproj file",) if towers else ()
