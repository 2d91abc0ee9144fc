"""What quantization at load asks of calibration. The loader cannot run a model, so another package does that."""

import hashlib
import os
from pathlib import Path
from typing import Protocol

from quantmesh_loader.checkpoint import Checkpoint
from quantmesh_loader.progress import Report
from quantmesh_loader.quant.statistics import Statistics
from quantmesh_protos.errors import InvalidArgumentError

SELF = "self"


class Calibrator(Protocol):
    """`given` is a value of the `calibration` key."""

    report: Report
    digest: str  # of the statistics that it has gathered, if it has

    def statistics(self, checkpoint: Checkpoint, given: str) -> Statistics:
        """Gives those to round with."""

    def sensitivity(self, checkpoint: Checkpoint, given: str) -> tuple[Statistics, Path]:
        """Gives statistics that have the rows' importance, and the folder that keeps them."""


def calibration_file(given: object) -> Path | None:
    """Gives the file that a value of the `calibration` key names, if it names one."""
    if given is None or given == SELF:
        return None
    if not isinstance(given, str) or not os.path.isfile(path := os.path.expanduser(given)):
        raise InvalidArgumentError(
            f"quant_kwargs: calibration is {given!r:.200}, which is no file; "
            "give self, a text file or an importance matrix"
        )
    return Path(path)


def digest_file(given: object) -> str:
    if (path := calibration_file(given)) is None:
        return ""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
