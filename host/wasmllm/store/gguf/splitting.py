"""How byte-level vocabularies split text into words. A GGUF file only names its way."""

from dataclasses import dataclass

_ENDINGS = "'s|'t|'re|'ve|'m|'ll|'d"
_ANY_CASE = "(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = _ENDINGS + r"| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"


@dataclass(frozen=True, slots=True)
class Splitting:
    patterns: tuple[str, ...]
    """Each splits what the one before it left."""
    whole_words: bool = False
    """Whether a word that is in the vocabulary is taken as it is, whatever the merges say."""
    adds_bos: bool = False
    """Unless the file says."""


def _by_letters(number: str) -> tuple[str]:
    return (rf"{_ANY_CASE}|{_LEAD}\p{{L}}+|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}",)


def _by_case(number: str, ending: str = "") -> tuple[str]:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return (rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",)


_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
_NAMES = {
    "default": Splitting((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "gpt-2 phi-2 mpt olmo trillion granite-docling gigachat mellum a.x-4.0": Splitting((_GPT2,)),
    "roberta-bpe modern-bert": Splitting((_GPT2,)),
    "smollm starcoder refact command-r minerva-7b": Splitting((_DIGIT, _GPT2)),
    "llama3 llama-v3 llama-bpe falcon3": Splitting(_by_letters(_DIGITS), True, True),
    "dbrx smaug-bpe": Splitting(_by_letters(_DIGITS)),
    "qwen2 deepseek-r1-qwen stablelm2 megrez kormo f2llmv2": Splitting(_by_letters(_DIGIT)),
    "tekken pixtral": Splitting(_by_case(_DIGIT), True, True),
    "gpt-4o": Splitting(_by_case(_DIGITS, f"{_ANY_CASE}?")),
    "granite-embed-multi-97m": Splitting(_by_case(_DIGITS, f"{_ANY_CASE}?"), True),
    "deepseek-coder": Splitting(
        (
            r"[\r\n]",
            r"\s?\p{L}+",
            r"\s?\p{P}+",
            "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+",
            _DIGIT,
        )
    ),
}
SPLITTINGS = {name: splitting for names, splitting in _NAMES.items() for name in names.split()}
