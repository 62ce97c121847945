"""How a model sets its thought apart from its answer."""

from collections.abc import Collection
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class ThoughtTags:
    opening: str
    closing: str

    def are_in(self, template: str) -> bool:
        return self.opening in template or self.closing in template


@dataclass(frozen=True, slots=True)
class Thinking:
    """Where a prompt leaves a model whose answer may begin with a thought."""

    tags: ThoughtTags
    is_open: bool
    """The prompt has opened the thought."""
    wanted: bool | None
    """The chat's switch."""
    is_expected: bool = True
    """False if only the vocabulary has the tags, as with the plain kin of a thinking model."""


_KNOWN = (
    ThoughtTags("<think>", "</think>"),
    ThoughtTags("[THINK]", "[/THINK]"),
    ThoughtTags("<seed:think>", "</seed:think>"),
    ThoughtTags("<|channel>thought", "<channel|>"),
)


def find_tags(template: str, control_tokens: Collection[str]) -> ThoughtTags | None:
    """None for a model that does not think."""
    for tags in _KNOWN:
        if tags.are_in(template) or tags.closing in control_tokens:
            return tags
    return None
