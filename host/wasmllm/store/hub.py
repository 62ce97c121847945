"""Bringing a Hugging Face repository into a directory that is either whole or not there."""

import contextlib
import json
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PurePosixPath

from filelock import FileLock

from wasmllm.errors import ModelError
from wasmllm.store.catalog import RECEIPT
from wasmllm.store.directory import read_directory
from wasmllm.store.files import is_present, read_object
from wasmllm.store.gguf.files import choose_parts, first_parts, model_name, part_names
from wasmllm.store.transfer import Listing, RemoteFile, fetch_file, list_repository
from wasmllm.store.weights import INDEX, SINGLE, find_weight_files

Progress = Callable[[int, int], None]
"""Told the bytes that are here, and the bytes in all."""

USUAL_TAG = "Q4_K_M"

_SETTINGS = re.compile(
    r"(config|generation_config|tokenizer|tokenizer_config|special_tokens_map|added_tokens"
    r"|chat_template|preprocessor_config|processor_config|modules|config_sentence_transformers"
    r"|sentence_[a-z-]+_config)\.json|.+\.jinja|LICENSE(\.md|\.txt)?"
)
_OLDER_TOKENIZER = re.compile(r"vocab\.(txt|json)|merges\.txt|.+\.model")
_FOLDER = re.compile(r"\.|\d+_\w+|additional_chat_templates")


def pull(repository: str, target: Path, progress: Progress = lambda done, total: None) -> None:
    """Download, update or repair `target`. An interrupted pull goes on where it stopped.

    `repository` is `owner/name`, then perhaps `@revision`, then perhaps `:tag` for a GGUF file.
    """
    repository, _, tag = repository.partition(":")
    listing = list_repository(repository)
    needed = _gguf_files(listing, tag) or list(_needed(listing))
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(_beside(target, "lock")):
            origin = read_object(target / RECEIPT).get("repository")
            if is_present(target) and origin != listing.repository:
                raise ModelError(
                    f"{target} already holds another model; choose another `--name`, or first run "
                    "`wasmllm models remove` on it"
                )
            _pull(listing, needed, target, progress)
    except OSError as error:
        raise ModelError(
            f"cannot write {error.filename or target}: {error.strerror}; mend that and pull again, "
            "which keeps what has arrived"
        ) from None


def remove(target: Path) -> bool:
    """Whether there was anything to delete. A link goes; what it points to stays."""
    if not is_present(target):
        return False
    try:
        if target.is_symlink() and not target.is_file():
            target.unlink()
        elif target.is_file():
            for name in part_names(target.name):
                target.with_name(name).unlink(missing_ok=True)
        else:
            shutil.rmtree(_set_aside(target))
    except OSError as error:
        raise ModelError(f"cannot remove {error.filename}: {error.strerror}") from None
    return True


def abandon(target: Path) -> bool:
    """Delete what an unfinished pull left, and say whether there was one."""
    with contextlib.suppress(OSError):
        _beside(target, "lock").unlink()
    return remove(_beside(target, "unfinished"))


def _pull(listing: Listing, needed: list[RemoteFile], target: Path, progress: Progress) -> None:
    wanted = {file.local_name: file for file in needed}
    if _is_current(target, listing, wanted):
        return
    staging = _beside(target, "unfinished")
    if INDEX in wanted:
        fetch_file(listing, wanted[INDEX], staging, target, lambda count: None)
        (staging / SINGLE).unlink(missing_ok=True)  # Another revision's would hide the index.
        shards = {file.relative_to(staging).as_posix() for file in find_weight_files(staging)}
        wanted |= {file.name: file for file in listing.files if file.name in shards}
    total, done = sum(file.size for file in wanted.values()), 0

    def report(count: int) -> None:
        progress(done + count, total)

    for file in wanted.values():
        fetch_file(listing, file, staging, target, report)
        done += file.size
    for name in set(_files_in(staging)) - wanted.keys():
        (staging / name).unlink()  # Left by a pull of another revision.
    read_directory(staging)
    receipt = {"repository": listing.repository, "revision": listing.commit, "files": list(wanted)}
    (staging / RECEIPT).write_text(json.dumps(receipt, indent=2))
    _publish(staging, target)


def _is_current(target: Path, listing: Listing, wanted: Iterable[str]) -> bool:
    """If so it is left untouched, which also keeps its packed weights valid."""
    receipt = read_object(target / RECEIPT)
    if receipt.get("revision") != listing.commit or not {*wanted} <= {*receipt["files"]}:
        return False
    files = (file for file in listing.files if file.local_name in receipt["files"])
    return all(file.matches(target / file.local_name) for file in files)


def _publish(staging: Path, target: Path) -> None:
    """Swap the directories, keeping any files that the user added to the old one."""
    if not target.exists():
        staging.rename(target)
        return
    pulled = read_object(target / RECEIPT).get("files", [])
    for name in set(_files_in(target)) - {*pulled, *_files_in(staging)}:
        (staging / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(target / name, staging / name, follow_symlinks=False)
    old = _set_aside(target)
    staging.rename(target)
    shutil.rmtree(old)


def _gguf_files(listing: Listing, tag: str) -> list[RemoteFile]:
    """Without a tag: none if there are safetensors, or else the only model or the usual one."""
    files = {file.name: file for file in listing.files}
    if not tag and any(PurePosixPath(name).name in (SINGLE, INDEX) for name in files):
        return []
    if not (models := first_parts(files)):
        wanted = "GGUF file; leave out the tag" if tag else f"{SINGLE} and no GGUF file"
        raise ModelError(
            f"{listing.repository} has no {wanted}, or choose a repository that has; wasmllm "
            "never reads pickles (.bin)"
        )
    tag = tag or (models[0] if len(models) == 1 else USUAL_TAG)
    if len(chosen := choose_parts(files, tag)) != 1:
        raise ModelError(
            f"{listing.repository} has {len(chosen) or 'no'} GGUF models for {tag!r}; after the "
            f"colon, name one of these or its type: {', '.join(chosen or map(model_name, models))}"
        )
    [parts] = chosen.values()
    if missing := [name for name in parts if name not in files]:
        raise ModelError(f"{listing.repository} lacks {missing[0]}; choose another quantisation")
    return [files[name] for name in parts]


def _needed(listing: Listing) -> Iterator[RemoteFile]:
    """All but the shards, which the index names. Other formats and any code are left out."""
    names = {file.name for file in listing.files}
    for file in sorted(listing.files, key=lambda file: file.size):
        path = PurePosixPath(file.name)
        if _FOLDER.fullmatch(str(path.parent)) and (
            _SETTINGS.fullmatch(path.name)
            or path.name == SINGLE
            or (file.name == INDEX and SINGLE not in names)
            or (
                _OLDER_TOKENIZER.fullmatch(path.name)
                and str(path.with_name("tokenizer.json")) not in names
            )
        ):
            yield file


def _files_in(directory: Path) -> list[str]:
    files = (path for path in directory.rglob("*") if path.is_symlink() or path.is_file())
    return [path.relative_to(directory).as_posix() for path in files]


def _set_aside(directory: Path) -> Path:
    """Hidden first, so that an interrupted removal leaves no half of a model in sight."""
    aside = _beside(directory, "removed")
    shutil.rmtree(aside, ignore_errors=True)
    return directory.rename(aside)


def _beside(target: Path, purpose: str) -> Path:
    return target.with_name(f".{target.name}.{purpose}")
