"""A folder's chat templates, found as transformers finds them."""

from pathlib import Path

from quantmesh_loader.settings import Settings
from quantmesh_loader.sources.lfs import refuse_lfs_pointer
from quantmesh_loader.sources.source import TEMPLATE_FILES
from quantmesh_protos.documents import read_text_file


def read_templates(folder: Path, tokenizer_config: Settings) -> dict[str, str]:
    """Reads a folder's chat templates by their names, such as "default" or "tool_use".

    They all come from the first place that has any. The last place is the file of a multimodal model's processor.
    """
    return (
        _from_files(folder)
        or _from_config(tokenizer_config)
        or _from_config(Settings.from_json(folder / "chat_template.json"))
    )


def _from_files(folder: Path) -> dict[str, str]:
    templates = {}
    for file, name in TEMPLATE_FILES.items():
        if (path := folder / file).exists():
            refuse_lfs_pointer(path)
            templates[name] = read_text_file(path)
    return templates


def _from_config(config: Settings) -> dict[str, str]:
    given = config.values.get("chat_template")
    if not given:
        return {}
    if not isinstance(given, list):
        return {"default": config.get("chat_template", str)}
    named = [Settings(config.origin, entry) for entry in given if isinstance(entry, dict)]
    return {entry.get("name", str): entry.get("template", str) for entry in named if "name" in entry}
