"""Turns a source, which is a path or a Hub id, into files on this machine.

The huggingface-hub client does the transfers, so its cache, token, endpoint, offline mode and
progress bars all apply. This module chooses the files and words the failures.
"""

import glob
import json
import os
import re
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub as client
from huggingface_hub import errors

from surgery.checkpoint.files.components import convertible_components, listed_components
from surgery.checkpoint.files.folders import CONFIG
from surgery.checkpoint.files.index import INDEX, MODULAR_INDEX, is_modular, is_pipeline, without_places
from surgery.checkpoint.files.notices import is_notice
from surgery.checkpoint.files.patience import LISTING_REQUESTS, Answer, default_timeout, in_time
from surgery.checkpoint.files.tensors import PICKLES, WEIGHTS_STEM
from surgery.checkpoint.findings import printable
from surgery.errors import CheckpointError
from surgery.resources import user_path

MAX_INDEX_BYTES = 1 << 20
HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(/(?P<inside>.*))?", re.ASCII)
SNAPSHOT = re.compile(
    r"(?P<root>.*/models--(?P<owner>\w[\w.-]*?)--(?P<name>\w[\w.-]*)/snapshots/(?P<commit>[0-9a-f]{40}))(/.*)?",
    re.ASCII,
)
# Such as `model.fp16.safetensors` or `model.safetensors.index.fp16.json`: a second copy of the weights.
VARIANT = re.compile(r".*\.(\w+(-\d+-of-\d+)?\.safetensors|safetensors\.index\.\w+\.json)")
COMPONENT_FILES = (".safetensors", ".json", ".txt", ".model", ".jinja")
NOT_THE_HUB = "the answer is not the Hub's; it may be the page of a proxy or a login"
Names = (
    Collection[str] | Callable[[dict[str, Any]], Collection[str]]
)  # components, or a way from the index to them


@dataclass(frozen=True)
class Resolved:
    path: Path  # the pipeline folder, transformer folder or file that was asked for
    root: Path  # where its licence and model card are; `path` itself if nothing is known around it
    repo_id: str | None = None
    revision: str | None = None  # a commit hash


def resolve(
    src: str | os.PathLike[str],
    *,
    revision: str | None = None,
    subfolder: str | None = None,
    token: str | bool | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    local_files_only: bool = False,
    transformers_only: bool = False,
    without: Names = (),
    configs_only: Collection[str] = (),
) -> Resolved:
    """Find `src` on disk, or else fetch what is needed of `owner/name[/folder or file]` from the Hub.

    With `transformers_only`, a pipeline's text encoders and VAE are not fetched; nor ever are the
    components in `without`, or the weights of those in `configs_only`.
    """
    text = os.fspath(src)
    if not text:
        raise CheckpointError("The source is empty. Give a path, or a Hub id such as owner/name.")
    local = user_path(text)
    if os.path.exists(local):
        return _describe(local.joinpath(*_inside(subfolder)))
    match = HUB_ID.fullmatch(text)
    if match is None:
        raise CheckpointError(f"{text!r} does not exist, and is not a Hub id such as owner/name.")

    offline = local_files_only or client.is_offline_mode()
    target = PurePosixPath(*_inside(match["inside"]), *_inside(subfolder))
    with _plain_errors(text, match["repo"], revision, offline):
        repo = _Repo(match["repo"], revision, token, user_path(cache_dir) if cache_dir else None, offline)
        target, needed = _choose(repo, target, transformers_only, without, configs_only)
        notices = [
            name for name in repo.files if name.parent in (PurePosixPath(), target) and is_notice(name.name)
        ]
        root = repo.fetch(needed + notices)
    if repo.silence:
        warnings.warn(
            f"The Hub cannot be reached ({repo.silence}). Using the cached {repo.id}.", stacklevel=2
        )
    return Resolved(root / target, root, repo.id, root.name)


def in_repository(src: str | os.PathLike[str], repo_id: str | None) -> bool:
    """Whether `src` would be fetched from that repository."""
    match = HUB_ID.fullmatch(text := os.fspath(src))
    return bool(match and match["repo"] == repo_id) and not os.path.exists(user_path(text))


def _inside(folder: str | None) -> tuple[str, ...]:
    path = PurePosixPath(folder or "")
    if path.is_absolute() or ".." in path.parts:
        raise CheckpointError(f"The subfolder {folder!r} leads outside the checkpoint.")
    return path.parts


def _describe(path: Path) -> Resolved:
    if not os.path.exists(path):
        raise CheckpointError(f"{str(path)!r} does not exist. Check the subfolder.")
    # Not `resolve()`: a file in the Hub's cache is a link to a blob without a name.
    full = Path(os.path.abspath(path))
    if cached := SNAPSHOT.fullmatch(full.as_posix()):
        return Resolved(path, Path(cached["root"]), f"{cached['owner']}/{cached['name']}", cached["commit"])
    return Resolved(path, full.parent if path.is_dir() and is_pipeline(full.parent) else path)


class _Unanswered(Exception):
    """The Hub stalled, or something else answered in its place."""


def _ask(question: Callable[[], Answer], requests: int = 1) -> Answer:
    try:
        return in_time(question, requests)
    except TimeoutError as error:
        raise _Unanswered(str(error)) from error
    except Exception as error:
        if _is_transport(error) or isinstance(error, OSError):
            raise
        raise _Unanswered(NOT_THE_HUB) from error  # the client tripped over what it was sent


def _is_transport(error: BaseException) -> bool:
    """The errors of the client's transports (httpx, httpx2, Xet) share no base class across releases."""
    return type(error).__module__.startswith(("http", "huggingface_hub", "hf_xet"))


class _Repo:
    """One commit of a repository, so that a push between two requests cannot mix revisions."""

    def __init__(
        self,
        repo_id: str,
        revision: str | None,
        token: str | bool | None,
        cache_dir: Path | None,
        offline: bool,
    ) -> None:
        self.id, self.cache_dir, self.offline = repo_id, cache_dir, offline
        self.silence: _Unanswered | None = None  # why the cache alone is used, if that was not asked for
        self.api = client.HfApi(token=token, library_name="dit-surgery")
        try:
            self._open(revision)
        except _Unanswered as silence:
            self.offline = True
            try:
                self._open(revision)
            except Exception:
                raise silence from silence.__cause__
            self.silence = silence

    def _open(self, revision: str | None) -> None:
        def commit(offline: bool = self.offline) -> Any:
            return self.api.resolve_revision(
                self.id, revision=revision, cache_dir=self.cache_dir, local_files_only=offline
            )

        self.revision = commit() if self.offline else _ask(commit)
        self.files = sorted(map(PurePosixPath, self._list()))

    def _list(self) -> list[str]:
        try:
            tree = client.get_cached_repo_tree(self.id, revision=self.revision, cache_dir=self.cache_dir)
            return [entry.path for entry in tree]
        except errors.CachedRepoTreeNotFoundError:
            if not self.offline:
                commit = self.revision.resolved
                return _ask(lambda: self.api.list_repo_files(self.id, revision=commit), LISTING_REQUESTS)
        # A cache that was filled file by file has no listing.
        root = self.fetch([])
        return [path.relative_to(root).as_posix() for path in root.rglob("*") if path.is_file()]

    def fetch(self, names: list[PurePosixPath]) -> Path:
        """Download the files that the cache lacks, and return the snapshot's folder."""
        try:
            with default_timeout():
                folder = self.api.snapshot_download(
                    self.id,
                    revision=self.revision,
                    cache_dir=self.cache_dir,
                    local_files_only=self.offline,
                    allow_patterns=[glob.escape(str(name)) for name in names],
                )
        except Exception as error:
            if self.silence is None and (_is_transport(error) or isinstance(error, OSError | RuntimeError)):
                raise
            raise self.silence or _Unanswered(NOT_THE_HUB) from error
        return Path(str(folder))

    def children(self, folder: PurePosixPath) -> list[PurePosixPath]:
        return [name for name in self.files if name.parent == folder]


def _choose(
    repo: _Repo,
    target: PurePosixPath,
    transformers_only: bool,
    without: Names,
    configs_only: Collection[str],
) -> tuple[PurePosixPath, list[PurePosixPath]]:
    """What to open, and the files that takes."""
    if indexes := [target / name for name in (INDEX, MODULAR_INDEX) if target / name in repo.files]:
        needed = [name for name in repo.children(target) if name.suffix == ".json"]
        # These names only select among the repository's own files; the check judges them.
        index = _read_index(repo, indexes[0])
        if is_modular(index):
            index = without_places(_read_index(repo, indexes[-1]))
        without = without(index) if callable(without) else without
        for component in convertible_components(index) if transformers_only else listed_components(index):
            if component in configs_only:
                needed += [name for name in repo.children(target / component) if name.name == CONFIG]
            elif component not in without:
                needed += _component_files(repo, target / component)
        return target, needed

    if target not in repo.files:
        files = _component_files(repo, target)
        weights = [name for name in files if name.suffix == ".safetensors"]
        if weights and any(name.name.startswith(WEIGHTS_STEM) for name in files):
            return target, files
        if len(weights) != 1:
            below = [str(name) for name in repo.files if name.suffix == ".safetensors"]
            choices = ", ".join(repr(name) for name in below[:20]) + ", ..." * (len(below) > 20)
            raise CheckpointError(
                f"{str(repo.id / target)!r} on the Hub is not a pipeline, a transformer or a single file. "
                + (
                    f"Name a folder or file, as in {repo.id}/NAME. It has {choices}."
                    if below
                    else "It has no safetensors file." + _about_gguf(repo.files)
                )
            )
        target = weights[0]
    if target.suffix != ".safetensors":
        raise CheckpointError(
            f"{str(repo.id / target)!r} is not a safetensors file, and no other kind is read."
            + _about_gguf([target])
        )
    return target, [target, *(name for name in repo.children(target.parent) if name.name == CONFIG)]


def _about_gguf(names: list[PurePosixPath]) -> str:
    return " GGUF files are not supported." * any(name.suffix == ".gguf" for name in names)


def _read_index(repo: _Repo, index: PurePosixPath) -> dict[str, Any]:
    path = repo.fetch([index]) / index
    try:
        if path.stat().st_size > MAX_INDEX_BYTES:
            raise ValueError(f"it is larger than {MAX_INDEX_BYTES} bytes")
        entries = json.loads(path.read_text(encoding="utf-8-sig"))
        if not isinstance(entries, dict):
            raise ValueError("it is not a JSON object")
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{str(repo.id / index)!r} cannot be read: {error}.") from None
    return entries


def _component_files(repo: _Repo, folder: PurePosixPath) -> list[PurePosixPath]:
    """Configs, vocabularies and one copy of the weights; never code or pickles."""
    present = repo.children(folder)
    files = [name for name in present if name.suffix in COMPONENT_FILES]
    if not any(name.suffix == ".safetensors" for name in files):
        for name in present:
            if name.suffix in PICKLES:
                raise CheckpointError(
                    f"{str(repo.id / name)!r} is a pickle, which can run code when it is opened, so it was "
                    "not fetched. Use a revision with safetensors weights."
                )
    plain = [name for name in files if not VARIANT.fullmatch(name.name)]
    stems = tuple({re.split(r"[.-]", name.name)[0] + "." for name in plain if name.suffix == ".safetensors"})
    return [name for name in files if name in plain or not name.name.startswith(stems)]


@contextmanager
def _plain_errors(src: str, repo_id: str, revision: str | None, offline: bool) -> Iterator[None]:
    """Say what went wrong and what to do, in place of the client's request dumps."""
    log_in = "log in with `hf auth login` or set HF_TOKEN"
    again = "Run the same command again: finished files are kept."
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:
        # The client reports a refusal as "not in the cache", with the answer as its cause.
        cause = error.__cause__ if isinstance(error.__cause__, errors.HfHubHTTPError) else error
        status = cause.response.status_code if isinstance(cause, errors.HfHubHTTPError) else None
        if isinstance(error, _Unanswered):
            message = f"{src!r} does not exist here, and the Hub cannot be reached ({error}). {again}"
        elif isinstance(cause, errors.HFValidationError):
            message = f"{src!r} does not exist, and is not a valid Hub id."
        elif isinstance(cause, errors.GatedRepoError):
            page = f"{client.constants.ENDPOINT}/{repo_id}"
            message = f"{repo_id} is gated. Accept its terms at {page}, then {log_in}."
        elif isinstance(cause, errors.RevisionNotFoundError):
            message = f"{repo_id} has no branch, tag or commit {revision!r}."
        elif isinstance(cause, errors.RepositoryNotFoundError):
            message = (
                f"{src!r} does not exist here, and the Hub has no {repo_id}. If it is private, {log_in}."
            )
        elif status in (401, 403):
            message = f"The Hub refused the token for {repo_id} (HTTP {status}). With another, {log_in}."
        elif status is not None:
            message = f"The Hub answered HTTP {status} for {repo_id}. {again}"
        elif not _is_transport(error) and not isinstance(error, OSError | RuntimeError):
            raise
        elif offline:
            message = (
                f"{src!r} does not exist here, and the Hub cache lacks all or part of it. Offline mode is on "
                "(HF_HUB_OFFLINE or local_files_only): run once without it."
            )
        elif isinstance(error, errors.RevisionResolutionError):
            message = (
                f"{src!r} does not exist here, and the Hub cannot be reached ({error.__cause__}). {again}"
            )
        else:
            message = f"The download of {repo_id} stopped ({error.__cause__ or error}). {again}"
        raise CheckpointError(printable(message, 2000)) from error
