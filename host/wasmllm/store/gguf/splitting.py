"""How vocabularies with merges split text into words. A GGUF file only names its way."""

from dataclasses import dataclass

_ENDINGS = "'s|'t|'re|'ve|'m|'ll|'d"
_ANY_CASE = "(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = _ENDINGS + r"| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_EASTERN = "[\u0800-\u9fa5\uac00-\ud7ff]+"
_LEFT_OUT = "\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c88\u2d00-\u2d2d\ua790-\ua7fa\uab30-\uab68"
_LEFT_OUT += "\U00010570-\U000105bc\U00016e40-\U0001df1e"
_CASED = rf"\s?[\p{{Lu}}\p{{Ll}}\p{{Lt}}&&[^{_LEFT_OUT}]]+"
_SIGNS = "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+"
_UNBROKEN = " ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"


@dataclass(frozen=True, slots=True)
class Splitting:
    patterns: tuple[str, ...]
    """Each splits what the one before it left."""
    whole_words: bool = False
    """Whether a word that is in the vocabulary is taken as it is, whatever the merges say."""
    adds_bos: bool = False
    """Unless the file says."""
    in_bytes: bool = True
    """Or else in characters, with spaces marked and bytes to fall back on, as in SentencePiece."""


def _by_letters(number: str, after_signs: str = r"[\r\n]*") -> tuple[str]:
    signs = rf" ?[^\s\p{{L}}\p{{N}}]+{after_signs}"
    return (rf"{_ANY_CASE}|{_LEAD}\p{{L}}+|{number}|{signs}|{_SPACES}",)


def _by_case(number: str, ending: str = "") -> tuple[str]:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return (rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",)


_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
_NAMES = {
    "default": Splitting((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "gpt-2 phi-2 mpt olmo trillion granite-docling gigachat mellum a.x-4.0": Splitting((_GPT2,)),
    "roberta-bpe modern-bert": Splitting((_GPT2,)),
    "smollm starcoder refact command-r minerva-7b exaone": Splitting((_DIGIT, _GPT2)),
    "llama3 llama-v3 llama-bpe falcon3 midm-2.0": Splitting(_by_letters(_DIGITS), True, True),
    "minicpm5": Splitting((_DIGITS, *_by_letters(r"\p{N}+")), True),
    "dbrx smaug-bpe": Splitting(_by_letters(_DIGITS)),
    "qwen2 deepseek-r1-qwen stablelm2 megrez kormo f2llmv2": Splitting(_by_letters(_DIGIT)),
    "tekken pixtral": Splitting(_by_case(_DIGIT), True, True),
    "gpt-4o kanana2": Splitting(_by_case(_DIGITS, f"{_ANY_CASE}?")),
    "granite-embed-multi-97m": Splitting(_by_case(_DIGITS, f"{_ANY_CASE}?"), True),
    "deepseek-coder": Splitting((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _EASTERN, _DIGIT)),
    "deepseek-llm": Splitting((r"[\r\n]", _CASED, _SIGNS, r"\s+\z", _EASTERN, r"\p{N}+")),
    "falcon": Splitting((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "poro-chat": Splitting((_UNBROKEN,)),
    "viking": Splitting((_UNBROKEN, _DIGIT)),
    "seed-coder": Splitting(_by_letters(_DIGIT, after_signs="")),
    "gemma4 granite-embed-multi-311m": Splitting((r"[^\n]+|\n+",), in_bytes=False),
}
SPLITTINGS = {name: splitting for names, splitting in _NAMES.items() for name in names.split()}
