"""What goes into a collection, and what comes out."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

Where = Mapping[str, Any]
"""A filter on metadata, such as `{"team": "billing", "year": {"$gte": 2024}}`."""


class CollectionError(Exception):
    """The collection was made by another model, or by a newer SDK."""


@dataclass(frozen=True)
class Entry:
    id: str
    text: str
    metadata: Mapping[str, Any] = field(default_factory=dict)
    """Anything that JSON can hold. A filter sees its texts, numbers and lists of those."""


@dataclass(frozen=True)
class Match:
    id: str
    text: str
    metadata: dict[str, Any]
    score: float
    """What the matches were ordered by, highest first. Its scale depends on the search."""
    similarity: float | None
    """The cosine between its vector and the query's. None in a search by keyword alone."""
