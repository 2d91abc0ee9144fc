"""Downloads from the Hugging Face Hub, into its usual cache."""

import contextlib
import errno
import functools
import io
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants, errors, file_download, get_session, hf_raise_for_status, utils
from tqdm.auto import tqdm

from quantmesh_loader.progress import Report, following_writes
from quantmesh_loader.sources import selection
from quantmesh_loader.sources.gguf_header import TruncatedError, read_header
from quantmesh_loader.sources.hub_waits import AskedToWaitError, RateLimitedCaller, raising_if_asked_to_wait
from quantmesh_protos.errors import InvalidArgumentError, NotFoundError, QuantmeshError, UnavailableError

_PARALLEL_DOWNLOADS = 8

# A header's length is not known in advance, so a file's start is fetched in growing sizes between these two.
_MIN_HEADER_BYTES = 1 << 18
_MAX_HEADER_BYTES = 1 << 27


class Repository:
    """One commit of a repository on the Hub. When the Hub cannot be reached, its files are those in the cache."""

    def __init__(self, repo: str, revision: str | None, report: Report) -> None:
        self._repo = repo
        # Without a revision, a mirror may give the Hub's latest commit, and not the one that it serves.
        self._revision = revision or constants.DEFAULT_REVISION
        self._report = report
        self._cached_snapshot: Path | None = None
        self._unreachable: UnavailableError | None = None
        self._asked_to_wait: AskedToWaitError | None = None
        self.commit = ""
        self.files: list[str] = []
        try:
            with self._explain_errors():
                self._list_files_unless_asked_to_wait()
        except UnavailableError as error:
            self._unreachable = error
            self._cached_snapshot = self._find_cached()
            if self._cached_snapshot:
                self.commit = self._cached_snapshot.name
                self.files = [
                    str(path.relative_to(self._cached_snapshot))
                    for path in self._cached_snapshot.rglob("*")
                    if path.is_file()
                ]
            elif self._asked_to_wait:
                self._wait_and_list_files(self._asked_to_wait)
            else:
                raise

    def choose(self, name: str, tag: str | None, load_format: str) -> list[str]:
        """Chooses a model's weight files."""
        return self._choose(lambda: selection.choose(name, self.files, tag, load_format, self.download_one))

    def choose_adapter(self, name: str, tag: str | None) -> list[str]:
        return self._choose(lambda: selection.choose_adapter(name, self.files, tag))

    def _choose(self, among_files: Callable[[], list[str]]) -> list[str]:
        """Makes the choice. If only the cache could be listed, a missing file is blamed on the network."""
        try:
            return among_files()
        except (NotFoundError, InvalidArgumentError) as error:
            if not self._unreachable:
                raise
            if not self._asked_to_wait:
                raise UnavailableError(f"{self._unreachable}. In the cache: {error}") from None
        self._wait_and_list_files(self._asked_to_wait)
        return among_files()

    def _list_files(self) -> None:
        # Without a timeout, the client waits for ever on a network that drops packets.
        info = huggingface_hub.model_info(self._repo, revision=self._revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        self.commit = info.sha or ""
        self.files = [file.rfilename for file in info.siblings or ()]

    def _list_files_unless_asked_to_wait(self) -> None:
        """Fails instead of waiting, since a model that is in the cache should not have to wait."""
        try:
            with raising_if_asked_to_wait():
                self._list_files()
        except AskedToWaitError as asked:
            self._asked_to_wait = asked
            raise

    def _wait_and_list_files(self, asked: AskedToWaitError) -> None:
        caller = RateLimitedCaller(self._report)
        with self._explain_errors():
            caller.wait(asked)
            caller.call(self._list_files)
        self._cached_snapshot = None
        self._unreachable = None

    def download(self, files: Sequence[str]) -> Path:
        """Downloads files, and gives the folder that then holds them."""
        if self._cached_snapshot:
            return self._cached_snapshot
        progress = _DownloadProgress(self._report)
        caller = RateLimitedCaller(self._report)

        # `snapshot_download` would need the commit's tree, which a mirror may lack even where it has the files.
        def fetch(file: str) -> None:
            bar = progress.bar_for(file)
            caller.call(lambda: huggingface_hub.hf_hub_download(self._repo, file, revision=self.commit, tqdm_class=bar))

        pool = ThreadPoolExecutor(_PARALLEL_DOWNLOADS)
        try:
            # The client is silent while it waits for another process that is downloading the same file.
            with self._explain_errors(), following_writes(self._cache_folder(), "blobs/*", self._report):
                list(pool.map(fetch, files))
        finally:
            caller.cancel()
            pool.shutdown(wait=False, cancel_futures=True)
        self._remember_commit()
        return self._cache_folder() / "snapshots" / self.commit

    def download_one(self, file: str) -> Path:
        return self.download([file]) / file

    def download_headers(self, side_files: Sequence[str], weights: Sequence[str], folder: Path) -> Path:
        """Fills a folder, with each weight file as its header and a hole. A pickle has no header, and comes whole."""
        files = [*side_files, *weights]
        header_only = (
            [] if self._cached_snapshot else [file for file in weights if file.endswith((".gguf", ".safetensors"))]
        )
        if whole := [file for file in files if file not in header_only]:
            cache = self.download(whole)
        for file in files:
            path = folder / file
            if not path.resolve().is_relative_to(folder.resolve()):
                raise InvalidArgumentError(f"{self._repo} lists a file outside itself: {file}")
            path.parent.mkdir(parents=True, exist_ok=True)
            if file in header_only:
                self._download_header(file, path)
            else:
                path.symlink_to(cache / file)
        return folder

    def _download_header(self, file: str, path: Path) -> None:
        url = huggingface_hub.hf_hub_url(self._repo, file, revision=self.commit)
        caller = RateLimitedCaller(self._report)
        with self._explain_errors():
            size = caller.call(lambda: huggingface_hub.get_hf_file_metadata(url)).size or 0
        length = _MIN_HEADER_BYTES
        while True:
            with self._explain_errors():
                data = caller.call(functools.partial(_first_bytes, url, length))
            path.write_bytes(data)
            if length >= min(size, _MAX_HEADER_BYTES) or _holds_header(path, data):
                break
            length *= 4
        with path.open("r+b") as opened:
            opened.truncate(size)

    def _cache_folder(self) -> Path:
        name = file_download.repo_folder_name(repo_id=self._repo, repo_type="model")
        return Path(constants.HF_HUB_CACHE).expanduser() / name

    def _remember_commit(self) -> None:
        """Notes in the cache which commit the revision stands for, as the client does when it resolves one itself."""
        if self._revision == self.commit or ".." in self._revision:
            return
        ref = self._cache_folder() / "refs" / self._revision.lstrip("/")
        # The cache may be read-only.
        with contextlib.suppress(OSError):
            ref.parent.mkdir(parents=True, exist_ok=True)
            temporary = ref.with_name(f".{uuid.uuid4().hex}")
            try:
                temporary.write_text(self.commit)
                temporary.replace(ref)
            finally:
                temporary.unlink(missing_ok=True)

    def _find_cached(self) -> Path | None:
        try:
            return Path(
                huggingface_hub.snapshot_download(
                    self._repo, revision=self._revision, allow_patterns=[], local_files_only=True
                )
            )
        except OSError:
            return None

    @contextlib.contextmanager
    def _explain_errors(self) -> Iterator[None]:
        repo = self._repo
        try:
            yield
        except errors.GatedRepoError:
            raise QuantmeshError(f"{repo} is gated; accept its terms on the Hub, then run `hf auth login`") from None
        except errors.RevisionNotFoundError:
            raise NotFoundError(f"{repo} has no revision {self._revision!r}") from None
        except errors.RepositoryNotFoundError:
            raise NotFoundError(
                f"{repo} is neither a local path nor a model on the Hub; if it is private, run `hf auth login`"
            ) from None
        except errors.HFValidationError as error:
            raise InvalidArgumentError(f"{repo} is neither a local path nor a Hub id: {error}") from None
        except Exception as error:
            # The client lets through the errors of whichever HTTP library it uses.
            reason = str(error.__cause__ or error).strip().partition("\n")[0]
            raise UnavailableError(
                f"{repo} is not a local path, and could not be downloaded from the Hub: {reason}; "
                f"{_remedy(error)}, and the files that are complete will be kept"
            ) from None


class _DownloadProgress:
    """Reports the sum of several downloads. The client may open two bars for a file, and the further one counts."""

    def __init__(self, report: Report) -> None:
        self._report = report
        self._lock = threading.Lock()
        self._done: dict[str, int] = {}
        self._sizes: dict[str, int] = {}

    def bar_for(self, file: str) -> Any:
        """Returns a tqdm class that draws nothing, and counts the progress of one file."""
        note = functools.partial(self._note, file)

        class Bar(tqdm):  # type: ignore[type-arg]
            def __init__(self, *args: Any, **kwargs: Any) -> None:
                kwargs.update(file=io.StringIO(), disable=False)
                super().__init__(*args, **kwargs)

            def display(self, *_: Any, **__: Any) -> None:
                if self.total:
                    note(int(self.n), int(self.total))

        return Bar

    def _note(self, file: str, done: int, size: int) -> None:
        with self._lock:
            size = self._sizes.setdefault(file, size)
            self._done[file] = max(self._done.get(file, 0), min(done, size))
            self._report("download", sum(self._done.values()), sum(self._sizes.values()))


def _remedy(error: BaseException) -> str:
    cause = error.__cause__ or error
    response = getattr(cause, "response", None)
    status = cause.status if isinstance(cause, AskedToWaitError) else getattr(response, "status_code", None)
    if status == HTTPStatus.TOO_MANY_REQUESTS:
        return "run it again later, or after `hf auth login`, which raises the rate limit"
    if getattr(cause, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
        return f"free some space in {constants.HF_HUB_CACHE} and run it again"
    return "run it again"


def _first_bytes(url: str, length: int) -> bytearray:
    headers = utils.build_hf_headers() | {"Range": f"bytes=0-{length - 1}"}  # type: ignore[attr-defined]
    timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
    data = bytearray()
    with get_session().stream("GET", url, headers=headers, follow_redirects=True, timeout=timeout) as reply:
        hf_raise_for_status(reply)
        for chunk in reply.iter_bytes():
            data += chunk
            if len(data) >= length:  # A mirror may ignore the range.
                break
    return data


def _holds_header(path: Path, data: bytearray) -> bool:
    if path.suffix == ".safetensors":
        return len(data) >= 8 + int.from_bytes(data[:8], "little")
    try:
        read_header(path)
    except TruncatedError:
        return False
    return True
