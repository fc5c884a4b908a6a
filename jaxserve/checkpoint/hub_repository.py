"""Downloads one revision of a Hugging Face repository, and tracks its commits in huggingface_hub's cache.

A file counts as absent only if the listing of its commit lacks it. A 404 proves nothing, since mirrors give one for
files that they cannot fetch. huggingface_hub keeps each listing beside the files.
"""

import contextlib
import errno
import glob
import os
import re
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from concurrent import futures
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.utils.tqdm import tqdm

from jaxserve.errors import StartupError

T = TypeVar("T")

_COMMIT = re.compile(r"[0-9a-f]{40}")
_BUSY_STATUSES = (408, 429, 500, 502, 503, 504)
_RETRY_PAUSES = (1, 2, 4)
_REQUEST_TIMEOUT = 10
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES, errno.EPERM, errno.ENOTDIR)


class HubRepository:
    """One revision of a repository. A `silence` argument is how many seconds the Hub may send nothing."""

    def __init__(self, name: str, revision: str, cache: str | None, revision_flag: str) -> None:
        self._name = name
        self._revision = revision
        self._revision_flag = revision_flag
        self._cache = Path(os.path.expanduser(cache or constants.HF_HUB_CACHE)).resolve()
        self._root = self._cache / f"models--{name.replace('/', '--')}"
        # Any program that shares the cache moves the ref, and to a commit of which it may fetch only one file. So the
        # commits that the revision named before are kept too. Other cached commits may belong to other branches.
        self._ref = self._root / "refs" / revision
        self._history = self._root / "jaxserve-history" / quote(revision, safe="")
        self._listings: dict[str, set[str]] = {}
        self._last_progress_time = 0.0

    @property
    def offline(self) -> bool:
        return bool(constants.HF_HUB_OFFLINE)

    def folder(self, commit: str) -> Path:
        return self._root / "snapshots" / commit

    def known_commits(self) -> list[str]:
        """Lists the commits that the revision has named on this machine, newest first."""
        if _COMMIT.fullmatch(self._revision):
            return [self._revision]
        commits = []
        for path in (self._ref, self._history):
            with contextlib.suppress(OSError, ValueError):
                commits += _COMMIT.findall(path.read_text())
        return list(dict.fromkeys(commits))

    def remember(self, commit: str) -> None:
        """Records that the revision names this commit now, unless the cache is read-only."""
        if _COMMIT.fullmatch(self._revision):
            return
        commits = dict.fromkeys([commit, *self.known_commits()])
        with contextlib.suppress(OSError):
            _replace_text(self._history, "\n".join(commits))
            _replace_text(self._ref, commit)

    def has_all(self, commit: str, files: Sequence[str]) -> bool:
        """Returns whether each file is cached, or is known not to exist in this commit."""
        listing = self._listings.get(commit) or self._cached_listing(commit)
        if listing is None:
            return False
        return all(os.path.exists(self.folder(commit) / file) for file in listing.intersection(files))

    def download_newest(self, files: Sequence[str], *, silence: float, retry: bool) -> str:
        """Downloads the files of the commit that the revision names on the Hub, and returns that commit."""

        def download() -> str:
            commit = self._newest_commit(files, retry=retry)
            self._last_progress_time = time.monotonic()
            _retry_while_busy(lambda: self._download(commit, files, show_progress=False))
            return commit

        return self._call_hub(download, silence)

    def download_weights(self, commit: str, files: Sequence[str], *, silence: float | None) -> None:
        def download() -> None:
            _retry_while_busy(lambda: self._download(commit, files, show_progress=True))

        self._call_hub(download, silence)

    def _newest_commit(self, files: Sequence[str], *, retry: bool) -> str:
        """Asks a file for its commit, because a mirror's record of the repository can be older than its files."""
        if _COMMIT.fullmatch(self._revision):
            return self._revision
        for file in files:
            url = huggingface_hub.hf_hub_url(self._name, file, revision=self._revision)
            try:
                metadata = huggingface_hub.get_hf_file_metadata(url, timeout=_REQUEST_TIMEOUT, retry_on_errors=retry)
            except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
                raise
            except errors.HfHubHTTPError as error:
                if error.response.status_code == 404:
                    continue
                raise
            if not _COMMIT.fullmatch(metadata.commit_hash or ""):
                raise errors.FileMetadataError(f"{constants.ENDPOINT} does not answer as a Hugging Face Hub does")
            return str(metadata.commit_hash)
        problem = f"{self._name} is neither a folder nor a model on Hugging Face that has {files[0]}"
        raise StartupError(problem, f"check the spelling, and {self._revision_flag}")

    def _download(self, commit: str, files: Sequence[str], *, show_progress: bool) -> None:
        if self._cached_listing(commit) is None:
            # snapshot_download lists the commit too, and caches that, but if it cannot, it may report success.
            self._listings[commit] = set(huggingface_hub.list_repo_files(self._name, revision=commit))
        elif self.has_all(commit, files):
            return
        huggingface_hub.snapshot_download(
            self._name,
            revision=commit,
            cache_dir=self._cache,
            allow_patterns=[glob.escape(file) for file in files],
            tqdm_class=self._progress_bar(show=show_progress),
        )
        if not self.has_all(commit, files):
            raise _ListingFailed("the Hub did not list its files")

    def _cached_listing(self, commit: str) -> set[str] | None:
        try:
            tree = huggingface_hub.get_cached_repo_tree(self._name, revision=commit, cache_dir=self._cache)
        except (errors.CachedRepoTreeNotFoundError, errors.HFValidationError):
            return None
        return {file.path for file in tree}

    def _progress_bar(self, *, show: bool) -> type[tqdm]:
        """Returns a class of progress bar that also notes when bytes last arrived."""
        repository = self

        class ProgressBar(tqdm):
            def __init__(self, *arguments: Any, **options: Any) -> None:
                hidden = {} if show else {"disable": True}
                super().__init__(*arguments, **options | hidden)  # type: ignore[no-untyped-call]

            def update(self, n: float | None = 1) -> Any:
                if n:
                    repository._last_progress_time = time.monotonic()
                return super().update(n)

        return ProgressBar

    def _call_hub(self, call: Callable[[], T], silence: float | None) -> T:
        """Gives up after `silence` seconds without progress, since some of the library's requests have no timeout."""
        result: futures.Future[T] = futures.Future()

        def run() -> None:
            try:
                result.set_result(call())
            except Exception as error:  # The Hub's HTTP library, and so its errors, differ from version to version.
                result.set_exception(self._explain(error))

        self._last_progress_time = time.monotonic()
        threading.Thread(target=run, daemon=True).start()
        while not futures.wait([result], timeout=0.5).done:
            if silence and time.monotonic() - self._last_progress_time > silence:
                raise self._explain(TimeoutError(f"the Hub sent nothing for {silence:g} s"))
        return result.result()

    def _explain(self, error: Exception) -> StartupError:
        """Turns any failure of a download into an error that says what to do."""
        name = self._name
        if isinstance(error, StartupError):
            return error
        if isinstance(error, errors.GatedRepoError):
            fix = f"ask for access at https://huggingface.co/{name}, then set HF_TOKEN"
            return StartupError(f"{name} is gated, and this machine has no access to it", fix)
        if isinstance(error, errors.RevisionNotFoundError):
            return StartupError(f"{name} has no revision {self._revision}", f"check {self._revision_flag}")
        if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
            fix = "check the spelling; for a private model, set HF_TOKEN"
            return StartupError(f"{name} is neither a folder nor a model on Hugging Face", fix)
        if isinstance(error, OSError) and error.errno in _DISK_ERRORS:
            fix = "make room there, or name another folder with --download-dir or HF_HOME"
            return StartupError(f"{name} cannot be downloaded into {self._cache} ({error.strerror})", fix)

        if self.offline:
            cause = "HF_HUB_OFFLINE is set"
            fix = "start once without it, so that the cache gets the files and their listing"
        else:
            cause = str(error.__cause__ or error).strip().partition("\n")[0].removesuffix(": None.")
            fix = "check the spelling and the network; for a private model, set HF_TOKEN"
        commits = self.known_commits()
        if commits and os.path.isdir(self.folder(commits[0])) and self._cached_listing(commits[0]) is None:
            fix += f"; or, if you know that it is complete, give the folder {self.folder(commits[0])}"
        return StartupError(f"{name} could not be downloaded ({cause or type(error).__name__})", fix)


class _ListingFailed(Exception):
    """A download claimed success, but the commit's files are not all there."""


def _retry_while_busy(download: Callable[[], None]) -> None:
    """huggingface_hub retries most requests itself, but not a 5xx for a file's content, nor in 1.x for a listing."""
    for pause in _RETRY_PAUSES:
        try:
            return download()
        except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
            cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
            if not (isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code in _BUSY_STATUSES):
                raise
        except _ListingFailed:
            pass
        time.sleep(pause)
    return download()


def _replace_text(path: Path, text: str) -> None:
    """Other processes may be reading the file, so it is replaced whole."""
    if path.exists() and path.read_bytes() == text.encode():
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f"{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        temporary.write_text(text)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
