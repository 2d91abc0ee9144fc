"""Writes a model as it would be loaded: as a GGUF file, or as a folder."""

from dataclasses import replace
from pathlib import Path

from quantmesh_loader import writing
from quantmesh_loader.exporter.folder import write_folder
from quantmesh_loader.exporter.gguf.file import write_gguf
from quantmesh_loader.load_options import resolve
from quantmesh_loader.progress import Report
from quantmesh_loader.readers import reading, text
from quantmesh_loader.sources.source import find_model
from quantmesh_protos.errors import InvalidArgumentError
from quantmesh_protos.options import ModelOptions


def export(given: ModelOptions, target: Path, report: Report) -> tuple[str, ...]:
    """Writes a GGUF file if the target's name ends in .gguf, and otherwise a folder. Returns notices for the user."""
    options = resolve(given)
    as_gguf = target.suffix.lower() == ".gguf" and not target.is_dir()
    target = target.resolve()
    if as_gguf:
        writing.check_new_file(target)
    else:
        writing.check_new_folder(target)
    source = find_model(options.source, report)
    # No format of an export can hold rotated matrices.
    unrotated = replace(options, target=replace(options.target, reads_rotated=False))
    checkpoint = reading.read_model(source, unrotated, report)
    if checkpoint.spec.HasField("pooling"):
        raise InvalidArgumentError(f"{source.name} does not generate text, and only such models can be exported")
    checkpoint_text = text.read_text(source.path, source.trust_remote_code)
    exported_text = text.apply_overrides(checkpoint_text, options.text, report)
    write = write_gguf if as_gguf else write_folder
    left_out = ["The vision tower is not exported: the result takes text only"] if checkpoint.tower else []
    return (*checkpoint.notices, *left_out, *write(checkpoint, exported_text, target, report))
