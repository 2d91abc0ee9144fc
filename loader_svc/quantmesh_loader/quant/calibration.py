"""The interface through which quantization gets calibration's statistics, and the `calibration` option's values."""

import hashlib
import os
from pathlib import Path
from typing import Protocol

from quantmesh_loader.checkpoint import Checkpoint
from quantmesh_loader.progress import Report
from quantmesh_loader.quant.statistics import Statistics
from quantmesh_protos.errors import InvalidArgumentError

# With this value of the option, the model is calibrated on text that it generates itself.
SELF = "self"


class Calibrator(Protocol):
    """Provides statistics for a value of the `calibration` option."""

    report: Report
    # This identifies the statistics that were gathered. It is empty until there are any.
    digest: str

    def is_importance_matrix(self, calibration: str) -> bool:
        """Tells whether a value names a file of llama.cpp's importance matrices."""

    def statistics(self, checkpoint: Checkpoint, calibration: str) -> Statistics:
        """Gives the statistics to round with."""

    def sensitivity(self, checkpoint: Checkpoint, calibration: str) -> tuple[Statistics, Path]:
        """Gives statistics that include the rows' importance, as a plan needs, and the folder that holds them."""


def calibration_file(calibration: object) -> Path | None:
    """Gives the file that a value of the `calibration` key names, if it names one."""
    if calibration is None or calibration == SELF:
        return None
    if not isinstance(calibration, str) or not os.path.isfile(path := os.path.expanduser(calibration)):
        raise InvalidArgumentError(
            f"quant_kwargs: calibration is {calibration!r:.200}, which is no file; "
            "give self, a text file or an importance matrix"
        )
    return Path(path)


def digest_file(calibration: object) -> str:
    """Gives a digest of the file that the `calibration` option names, or an empty string if it names none."""
    path = calibration_file(calibration)
    if path is None:
        return ""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
