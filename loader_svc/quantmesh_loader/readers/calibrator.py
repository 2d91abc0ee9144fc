"""Finds the statistics that a load asks for: in an importance matrix, in the cache, or by having them gathered."""

from dataclasses import replace
from importlib.metadata import entry_points
from pathlib import Path

from quantmesh_loader.checkpoint import Checkpoint
from quantmesh_loader.progress import Report
from quantmesh_loader.quant import statistics_cache
from quantmesh_loader.quant.calibration import SELF, calibration_file, digest_file
from quantmesh_loader.quant.statistics import Statistics, read_statistics
from quantmesh_loader.readers import text
from quantmesh_loader.readers.importance_matrix import is_importance_matrix, read_importance_matrix
from quantmesh_loader.sources.source import Source
from quantmesh_loader.sources.version import digesting
from quantmesh_protos.entry import runs_only_on_cpu
from quantmesh_protos.errors import invalid
from quantmesh_protos.options import TextOptions

# Raise this with any change to what calibration gathers, so that cached statistics are not reused.
_METHOD_VERSION = 2


class CachingCalibrator:
    """A `Calibrator` for one load. If this node has the statistics with the `pinned` digest, it takes those."""

    def __init__(self, source: Source, options: TextOptions, report: Report, pinned: str) -> None:
        self.report = report
        self.digest = ""
        # Only text is run, so the statistics are the same with any projector.
        self._source = replace(source, projector=None)
        self._options = options
        self._pinned = pinned

    def is_importance_matrix(self, calibration: str) -> bool:
        file = calibration_file(calibration)
        return file is not None and is_importance_matrix(file)

    def statistics(self, checkpoint: Checkpoint, calibration: str) -> Statistics:
        file = calibration_file(calibration)
        if file and is_importance_matrix(file):
            return read_importance_matrix(file, checkpoint)
        if self._source.headers_only:
            # Only sizes are wanted, and statistics change no size.
            return {}
        return self.sensitivity(checkpoint, calibration)[0]

    def sensitivity(self, checkpoint: Checkpoint, calibration: str) -> tuple[Statistics, Path]:
        if runs_only_on_cpu(checkpoint.spec):
            raise invalid(
                "quantization",
                f"auto and calibration cannot run a {checkpoint.spec.architecture} model; use plain int8 or int4",
            )
        file = calibration_file(calibration)
        if file and is_importance_matrix(file):
            # An importance matrix says nothing of the rows, so the model's own text is used. The file is still read
            # here, so that a wrong one fails before the slow part.
            read_importance_matrix(file, checkpoint)
            calibration = SELF
        if not self.digest:
            self.digest = self._find_or_gather(checkpoint, calibration).name
        folder = statistics_cache.root() / self.digest
        return read_statistics(folder), folder

    def _find_or_gather(self, checkpoint: Checkpoint, calibration: str) -> Path:
        source = self._source
        text_spec = text.read_text(source.path, source.trust_remote_code)
        text_spec = text.apply_overrides(text_spec, self._options, self.report)
        inputs = [_METHOD_VERSION, digest_file(calibration), text_spec.tokenizer_json, text_spec.chat_template]
        with digesting(source, [*inputs, checkpoint.rotations], self.report) as version:
            key = version()[:32]

        def gather(folder: Path) -> None:
            # The loader cannot run a model, so another package does that.
            [plugin] = entry_points(group="quantmesh.loader", name="calibrate")
            plugin.load()(source, checkpoint, text_spec, calibration_file(calibration), folder, self.report)

        return statistics_cache.find_or_gather(key, self._pinned, gather, self.report)
