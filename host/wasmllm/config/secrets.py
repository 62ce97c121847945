"""Tokens and keys, from the file or the environment. No message here shows a value."""

import os
import re

from wasmllm.errors import ConfigError

_FITS_A_HEADER = re.compile(r"[!-~]*")


def from_environment(variable: str, key: str) -> str:
    # The name is left out too: it may be the secret itself, written under the wrong key.
    if not (value := os.environ.get(variable, "").strip()):
        raise ConfigError(f"the environment variable that `{key}` names is not set; export it")
    return value


def checked(secret: str, key: str) -> str:
    if not _FITS_A_HEADER.fullmatch(secret := secret.strip()):
        raise ConfigError(
            f"the value of `{key}` holds a space or a character that is not ASCII; copy it again"
        )
    return secret
