"""Finds the statistics that a load asks for: in an importance matrix, in the cache, or by having them gathered."""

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
from quantmesh_protos.options import TextOptions

_METHOD_VERSION = 1  # raise it with any change to what is gathered


class CachingCalibrator:
    """A `Calibrator`. With a `pinned` digest, it takes those statistics if this node has them."""

    def __init__(self, source: Source, options: TextOptions, report: Report, pinned: str) -> None:
        self.report, self.digest = report, ""
        self._source, self._options, self._pinned = source, options, pinned

    def statistics(self, checkpoint: Checkpoint, given: str) -> Statistics:
        if (file := calibration_file(given)) and is_importance_matrix(file):
            return read_importance_matrix(file, checkpoint)
        if self._source.headers_only:  # they change no size
            return {}
        return self.sensitivity(checkpoint, given)[0]

    def sensitivity(self, checkpoint: Checkpoint, given: str) -> tuple[Statistics, Path]:
        """An importance matrix says nothing of the rows, so the model's own text stands in for it."""
        if (file := calibration_file(given)) and is_importance_matrix(file):
            read_importance_matrix(file, checkpoint)  # so that a wrong one fails at once
            given, file = SELF, None
        if not self.digest:
            source = self._source
            words = text.apply_overrides(
                text.read_text(source.path, source.trust_remote_code), self._options, self.report
            )
            inputs = [_METHOD_VERSION, digest_file(given), words.tokenizer_json, words.chat_template]
            with digesting(source, inputs, self.report) as version:
                key = version()[:32]

            def gather(folder: Path) -> None:
                [plugin] = entry_points(group="quantmesh.loader", name="calibrate")
                plugin.load()(source, checkpoint, words, file, folder, self.report)

            self.digest = statistics_cache.find_or_gather(key, self._pinned, gather, self.report).name
        folder = statistics_cache.root() / self.digest
        return read_statistics(folder), folder
