"""Texts that can be searched by meaning and by keyword, kept in one of the app's databases."""

from wasmllm_sdk.collection._collection import Collection
from wasmllm_sdk.collection._types import CollectionError, Entry, Match, Where

__all__ = ["Collection", "CollectionError", "Entry", "Match", "Where"]
