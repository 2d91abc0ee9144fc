"""Decides which prediction head a load looks for, and finds its files. Gemma 4's assistant counts as such a head."""

from dataclasses import dataclass, replace

from quantmesh_loader.load_options import LoadOptions
from quantmesh_loader.progress import Report
from quantmesh_loader.settings import Settings
from quantmesh_loader.sources import companions
from quantmesh_loader.sources.gguf_header import read_header
from quantmesh_loader.sources.source import Source, find_model
from quantmesh_protos.errors import InvalidArgumentError, NotFoundError, invalid
from quantmesh_protos.options import SourceOptions
from quantmesh_protos.speculation import OPTION


@dataclass(frozen=True)
class WantedHead:
    """The head that a store entry should have."""

    # These are the head's own files. Without them, it is looked for in the model's.
    source: Source | None
    # A head that the user has asked for must be usable. Any other is left out if it is not.
    is_required: bool
    reads_prompt: bool
    # This is the load-time method for an assistant.
    quantization: str | None

    def key_parts(self) -> list[object]:
        return [self.source and self.source.identity(), self.is_required, self.reads_prompt, self.quantization]


def find_model_and_head(options: LoadOptions, report: Report) -> tuple[Source, WantedHead | None]:
    """Finds a model's files, and says which head its entry should have, if any."""
    config = options.speculation
    takes_head = options.target.engine == "native" and config.method in ("auto", "mtp")
    images = options.images if options.target.engine == "native" else None
    source = find_model(options.source, report, with_head=takes_head and not config.model, images=images)
    is_mtp = config.method == "mtp"
    if config.model:
        named = _find_named_head(config.model, is_mtp, report)
        return source, WantedHead(named, True, is_mtp, config.quantization) if named else None
    if not takes_head:
        return source, None
    file = source.head_file
    companion = (
        replace(source, path=file, weights=(file,), name=file.name, head_file=None, projector=None) if file else None
    )
    return source, WantedHead(companion, is_mtp, is_mtp, None)


def is_assistant(source: Source) -> bool:
    if source.is_gguf:
        metadata = read_header(source.path, skip_vocabulary=True).metadata
        return companions.is_assistant(metadata.values.get("general.architecture"))
    return companions.is_assistant(Settings.from_json(source.path / "config.json").values.get("model_type"))


def _find_named_head(name: str, is_mtp: bool, report: Report) -> Source | None:
    """Finds the files of `speculative_config`'s model. Gives None if they hold a draft model, which runs by itself."""
    try:
        source = find_model(SourceOptions(model=name), report)
        if source.is_gguf:
            is_head = companions.holds_prediction_head(read_header(source.path, skip_vocabulary=True))
        else:
            is_head = is_assistant(source)
    except (InvalidArgumentError, NotFoundError) as error:
        raise invalid(OPTION, str(error)) from None
    if is_mtp and not is_head:
        raise invalid(OPTION, f"{name} is neither a prediction head nor an assistant; use method=draft_model")
    return source if is_head else None
