"""Listing a Hugging Face repository and fetching its files, checked against their digests.

huggingface_hub gives the addresses, the token and its cache. The bytes come through httpx,
because huggingface_hub throws a partial file away when it is interrupted.
"""

import hashlib
import logging
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import httpx
import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from wasmllm.errors import ModelError
from wasmllm.store.files import is_inside

logger = logging.getLogger(__name__)

ATTEMPTS = 3
"""Tries in a row that bring no new byte, before a download is given up."""

TIMEOUT_SECONDS = 60
_ACCESS = "if it is private or gated, get access on huggingface.co and set HF_TOKEN"


@dataclass(frozen=True, slots=True)
class RemoteFile:
    name: str
    size: int
    sha256: str | None = None
    git_sha1: str | None = None

    @property
    def local_name(self) -> str:
        """A GGUF file leaves the folder that its repository keeps it in."""
        return self.name.rpartition("/")[2] if self.name.lower().endswith(".gguf") else self.name

    def matches(self, path: Path) -> bool:
        if not path.is_file() or path.stat().st_size != self.size:
            return False
        if not (expected := self.sha256 or self.git_sha1):
            return True
        blob = f"blob {self.size}\0".encode()
        digest = hashlib.sha256() if self.sha256 else hashlib.sha1(blob, usedforsecurity=False)
        with path.open("rb") as stream:
            return hashlib.file_digest(stream, lambda: digest).hexdigest() == expected


@dataclass(frozen=True, slots=True)
class Listing:
    repository: str
    commit: str
    files: tuple[RemoteFile, ...]


def list_repository(reference: str) -> Listing:
    """`owner/name` or `owner/name@revision`. Offline, Hugging Face's own cache may answer."""
    repository, _, revision = reference.partition("@")
    try:
        hub = huggingface_hub.HfApi()
        commit = hub.model_info(repository, revision=revision or None, timeout=TIMEOUT_SECONDS).sha
        tree = list(hub.list_repo_tree(repository, revision=commit, recursive=True))
    except errors.HFValidationError:
        raise ModelError(
            f"{reference!r} is not a repository; write it as owner/name, such as "
            "HuggingFaceTB/SmolLM2-360M-Instruct"
        ) from None
    except Exception as error:  # Its HTTP library, and so its exceptions, vary with its version.
        if _status(error) is None and (cached := _cached_listing(repository, revision or None)):
            logger.warning("the hub is out of reach; using the cached copy of %s", repository)
            return cached
        raise _failure(reference, error) from None
    files = (
        RemoteFile(file.path, file.size, file.lfs.sha256 if file.lfs else None, file.blob_id)
        for file in tree
        if isinstance(file, huggingface_hub.RepoFile) and is_inside(file.path)
    )
    return Listing(repository, commit or revision or "main", tuple(files))


def fetch_file(
    listing: Listing,
    file: RemoteFile,
    directory: Path,
    previous: Path,
    report: Callable[[int], None],
) -> None:
    """Put a file in `directory`: from there, `previous` or Hugging Face's cache if it can be."""
    path = directory / file.local_name
    path.parent.mkdir(parents=True, exist_ok=True)
    if not file.matches(path):
        cached = huggingface_hub.try_to_load_from_cache(
            listing.repository, file.name, revision=listing.commit
        )
        copies = [previous / file.local_name, *([Path(cached)] if isinstance(cached, str) else [])]
        path.unlink(missing_ok=True)
        if source := next(filter(file.matches, copies), None):
            _adopt(source, path)
        else:
            _download(listing, file, path, report)
    report(file.size)


def _adopt(source: Path, path: Path) -> None:
    """Weights share their disk space; settings are copied, since people edit them."""
    if path.suffix in (".safetensors", ".gguf"):
        try:
            return os.link(source.resolve(), path)
        except OSError:
            pass
    shutil.copyfile(source, path)


def _download(
    listing: Listing, file: RemoteFile, path: Path, report: Callable[[int], None]
) -> None:
    url = huggingface_hub.hf_hub_url(listing.repository, file.name, revision=listing.commit)
    version = file.sha256 or file.git_sha1 or listing.commit
    part = path.with_name(f"{path.name}.{version[:12]}.part")
    part.touch()
    what, failures, furthest = f"{file.name} of {listing.repository}", 0, 0
    while (start := part.stat().st_size) < file.size:
        failures, furthest = (0, start) if start > furthest else (failures, furthest)
        try:
            _append(url, part, file.size, report)
        except httpx.HTTPError as error:
            failures += 1
            if failures == ATTEMPTS or httpx.codes.is_client_error(_status(error) or 0):
                raise _failure(what, error) from None
    if not file.matches(part):
        part.unlink()
        raise ModelError(f"{what} arrived damaged; pull again")
    part.rename(path)


def _append(url: str, part: Path, size: int, report: Callable[[int], None]) -> None:
    start = part.stat().st_size
    headers = {**build_hf_headers(library_name="wasmllm"), "accept-encoding": "identity"}
    if start:
        headers["range"] = f"bytes={start}-"
    timeout = max(TIMEOUT_SECONDS, constants.HF_HUB_DOWNLOAD_TIMEOUT)
    # httpx drops the token when a redirect leaves the hub.
    with httpx.stream("GET", url, headers=headers, timeout=timeout, follow_redirects=True) as reply:
        reply.raise_for_status()
        resumed = reply.status_code == httpx.codes.PARTIAL_CONTENT
        with part.open("ab" if resumed else "wb") as stream:
            for chunk in reply.iter_bytes():
                stream.write(chunk)
                report(stream.tell())
                if stream.tell() > size:
                    return
            if stream.tell() < size:
                raise httpx.ReadError("the reply ended early")


def _cached_listing(repository: str, revision: str | None) -> Listing | None:
    folder = Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}")
    reference = folder / "refs" / (revision or "main")
    commit = reference.read_text().strip() if reference.is_file() else revision or "main"
    snapshot = folder / "snapshots" / commit
    paths = [path for path in snapshot.rglob("*") if path.is_file()]
    kinds = {path.name for path in paths} | {path.suffix for path in paths}
    if not (kinds >= {"config.json", "tokenizer.json", ".safetensors"} or ".gguf" in kinds):
        return None
    files = (RemoteFile(p.relative_to(snapshot).as_posix(), p.stat().st_size) for p in paths)
    return Listing(repository, snapshot.name, tuple(files))


def _status(error: Exception) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _failure(what: str, error: Exception) -> ModelError:
    if (status := _status(error)) in (401, 403, 404):
        return ModelError(
            f"the hub does not give {what} (HTTP {status}); check the name, and {_ACCESS}"
        )
    # Not the message of an HTTP error, which may hold a signed address.
    reason = f"HTTP {status}" if status else str(error).partition("\n")[0] or type(error).__name__
    return ModelError(
        f"cannot download {what} ({reason}); check the connection and try again, which keeps what "
        "has arrived"
    )
