"""Downloads from the Hugging Face Hub, into its usual cache."""

import io
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors
from tqdm.auto import tqdm

from quantmesh_protos.errors import InvalidArgumentError, NotFoundError, QuantmeshError, UnavailableError


def download(repo: str, revision: str | None, patterns: Sequence[str], report: Callable[[str, int, int], None]) -> Path:
    class Progress(tqdm):  # type: ignore[type-arg]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            kwargs.update(file=io.StringIO(), disable=False)
            super().__init__(*args, **kwargs)

        def display(self, *_: Any, **__: Any) -> None:
            if self.unit == "B" and self.total:
                report("download", int(self.n), int(self.total))

    try:
        folder = huggingface_hub.snapshot_download(
            repo, revision=revision, allow_patterns=list(patterns), ignore_patterns="*/*", tqdm_class=Progress
        )
    except errors.GatedRepoError:
        raise QuantmeshError(f"{repo} is gated; accept its terms on the Hub, then run `hf auth login`") from None
    except errors.RevisionNotFoundError:
        raise NotFoundError(f"{repo} has no revision {revision!r}") from None
    except errors.RepositoryNotFoundError:
        raise NotFoundError(
            f"{repo} is neither a local path nor a model on the Hub; if it is private, run `hf auth login`"
        ) from None
    except errors.HFValidationError as error:
        raise InvalidArgumentError(f"{repo} is neither a local path nor a Hub id: {error}") from None
    except Exception as error:  # the client lets through the errors of whichever HTTP library it uses
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UnavailableError(
            f"{repo} is not a local path, and could not be downloaded from the Hub: {reason}"
        ) from None
    return Path(folder)
