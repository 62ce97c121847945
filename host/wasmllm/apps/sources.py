"""A component's `source`, as a file on this machine."""

import hashlib
import logging
import re
import tempfile
import time
from pathlib import Path
from typing import IO

import httpx

from wasmllm.config.manifest_tables import Component
from wasmllm.errors import ComponentError
from wasmllm.machine import cache_directory

logger = logging.getLogger(__name__)

MAX_DOWNLOAD_MIB = 512
MAX_DOWNLOAD_SECONDS = 900
SILENCE_SECONDS = 30


def locate_source(root: Path, component: Component) -> Path:
    source = component.source
    if not isinstance(source, str):
        assert source.url is not None
        assert source.digest is not None
        return _cached(source.url, source.digest.removeprefix("sha256:").lower())
    if not (path := root / source).is_file():
        remedy = "run `wasmllm build`, or pass --build" if component.build else "check its `source`"
        raise ComponentError(f"there is no file {path}; {remedy}")
    return path


def _cached(text: str, digest: str) -> Path:
    try:
        url = httpx.URL(text)
    except (httpx.InvalidURL, UnicodeError):
        raise ComponentError("the `url` of its `source` is malformed; check it") from None
    # A URL's user and query may hold a secret.
    shown = f"{url.scheme}://{url.netloc.decode()}{url.path}"
    name = re.sub(r"[^\w-]+", "-", Path(url.path).stem, flags=re.ASCII)[:64] or "component"
    try:
        path = cache_directory("sources-1") / digest / f"{name}.wasm"
        if path.is_file() and _digest(path) == digest:
            return path
        logger.info("Downloading %s", shown)
        with tempfile.TemporaryDirectory(dir=path.parent.parent) as scratch:
            with (download := Path(scratch, path.name)).open("wb") as file:
                _download(url, shown, file)
            if (found := _digest(download)) != digest:
                raise ComponentError(
                    f"{shown} has the digest sha256:{found}, not sha256:{digest}; "
                    "change the manifest's `digest` only if you trust the new file"
                )
            path.parent.mkdir(exist_ok=True)
            return download.replace(path)
    except OSError as error:
        raise ComponentError(
            f"cannot keep {shown} in the cache: {error.strerror}; set WASMLLM_CACHE_DIR"
        ) from None


def _download(url: httpx.URL, shown: str, file: IO[bytes]) -> None:
    def failure(cause: object) -> ComponentError:
        return ComponentError(f"cannot download {shown}: {cause}; check the `url` and the network")

    deadline = time.monotonic() + MAX_DOWNLOAD_SECONDS
    try:
        with httpx.stream("GET", url, follow_redirects=True, timeout=SILENCE_SECONDS) as response:
            if not response.is_success:
                raise failure(f"the server answered {response.status_code}")
            for chunk in response.iter_bytes():
                file.write(chunk)
                if file.tell() > MAX_DOWNLOAD_MIB << 20 or time.monotonic() > deadline:
                    raise failure(f"it is over {MAX_DOWNLOAD_MIB} MiB or {MAX_DOWNLOAD_SECONDS} s")
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError, OverflowError) as error:
        raise failure(str(error) or type(error).__name__) from None


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
