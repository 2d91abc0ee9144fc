"""Tells which version of its files each of a model's options names now, so that `apply` can notice a change.

A local file's version is a digest of its content, and a Hub id's is its commit. No weights are downloaded or converted.
"""

import hashlib

from quantmesh_loader import pipeline
from quantmesh_loader.entries.store import Store
from quantmesh_loader.load_options import options_of_draft
from quantmesh_loader.progress import Report
from quantmesh_loader.readers import text
from quantmesh_loader.sources.source import find_adapter, find_model, local_path, open_repository
from quantmesh_loader.sources.version import digesting
from quantmesh_protos.options import ModelOptions, TextOptions
from quantmesh_protos.v1.loader_pb2 import Loaded, LoadedAdapter
from quantmesh_protos.v1.model_pb2 import TextSpec


def model_version(options: ModelOptions, store: Store, report: Report, reads_weights: bool, earlier: str = "") -> str:
    """Gives the version of a model's own files, of the kind of an `earlier` one.

    Unless it `reads_weights`, local files are only looked for.
    """
    if local_path(options.model, options.revision) is None:
        repository, tag = open_repository(options.model, options.revision, report)
        repository.choose(options.model, tag, options.load_format)
        return repository.commit
    find_model(options, report)
    return pipeline.version_of_files(options, store, report, earlier) if reads_weights else ""


def loaded_version(loaded: Loaded) -> str:
    """Returns what `model_version` would, for a model that has just been loaded."""
    return loaded.revision or pipeline.split_version(loaded.version)[0]


def other_versions(options: ModelOptions, store: Store, report: Report, reads_weights: bool) -> dict[str, str]:
    """Gives the versions of the files that the other options name, by option."""
    versions = {}
    if options.tokenizer is not None:
        versions["tokenizer"] = _tokenizer_version(options.tokenizer, options.trust_remote_code, report)
    if options.chat_template is not None:
        only_template = TextOptions(chat_template=options.chat_template)
        versions["chat_template"] = _digest(text.apply_overrides(TextSpec(), only_template, report))
    if options.speculation.model:
        versions["speculative_config"] = model_version(options_of_draft(options), store, report, reads_weights)
    if options.calibration:
        from quantmesh_loader.quant.calibration import digest_file

        versions["calibration"] = digest_file(options.calibration)
    return versions


def adapter_version(name: str, report: Report, reads_weights: bool) -> LoadedAdapter:
    """Gives the `revision` of an adapter on the Hub, or the `version` of a local one."""
    if local_path(name, None) is None:
        repository, tag = open_repository(name, None, report)
        repository.choose_adapter(name, tag)
        return LoadedAdapter(revision=repository.commit)
    source = find_adapter(name, None, report)
    if not reads_weights:
        return LoadedAdapter()
    with digesting(source, None, report) as digest:
        return LoadedAdapter(version=digest())


def _tokenizer_version(name: str, trust_remote_code: bool, report: Report) -> str:
    if local_path(name, None) is None:
        repository, _ = open_repository(name, None, report)
        return repository.commit
    return _digest(text.find_text(name, report, trust_remote_code))


def _digest(spec: TextSpec) -> str:
    return hashlib.sha256(spec.SerializeToString(deterministic=True)).hexdigest()
