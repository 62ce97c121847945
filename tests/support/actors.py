"""Models with a family's template and control tokens, which say their lines if they are let."""

import functools
import tempfile
from pathlib import Path

import numpy as np
import tokenizers

from tests.support.engines import Driver, request
from tests.support.stand_ins import LedgerRunner
from tests.support.tiny_models import copy_model, edit_json
from wasmllm.inference import Chunk
from wasmllm.models.generator import GeneratorModel
from wasmllm.store.directory import read_directory
from wasmllm.text.tokenizer import Tokenizer

_UNMARKED = ("think>", "tool_call>", "tool_response>", "><")
"""Added tokens that are not called special: tags as in Qwen's files, and a word of Granite's."""


def dress(directory, family):
    """Gives a model's folder the family's template and tokens."""
    tokenizer = tokenizers.Tokenizer.from_file(str(directory / "tokenizer.json"))
    for text in (*family.control_tokens.split(), family.end):
        add = tokenizer.add_tokens if text.endswith(_UNMARKED) else tokenizer.add_special_tokens
        add([tokenizers.AddedToken(text, normalized=False)])
    tokenizer.save(str(directory / "tokenizer.json"))
    settings = {"chat_template": family.template, "eos_token": family.end}
    edit_json(directory / "tokenizer_config.json", **settings)


class Actor:
    def __init__(self, family):
        self._folder = tempfile.TemporaryDirectory()
        path = copy_model(family.tokenizer, Path(self._folder.name) / "model")
        dress(path, family)
        directory = read_directory(path)
        self.tokenizer = tokenizer = Tokenizer(directory)
        self._runner = LedgerRunner(None)
        self._runner.vocabulary_size = size = tokenizer.raw.get_vocab_size()
        self.model = GeneratorModel(directory, tokenizer, self._runner, "actor")
        self._spellings = [tokenizer.token_bytes(id) for id in range(size)]
        self._end = tokenizer.raw.token_to_id(family.end)
        self._driver = Driver(self.model, max_input_tokens=4000, max_total_tokens=4400)
        self.chunks = []

    def prompt(self, chat):
        return self.spell(self.model.prepare(chat).tokens)

    def spell(self, tokens):
        return b"".join(self._spellings[token] for token in tokens).decode(errors="replace")

    def say(self, chat, lines, *, spelled=False, **options):
        """`lines` may be a function of what has been said. `spelled` avoids control tokens."""
        start = len(self.model.prepare(chat).tokens)
        avoided = list(self.tokenizer.control_tokens) if spelled else []

        def logits_after(tokens):
            said = b"".join(self._spellings[token] for token in tokens[start:])
            wanted = (lines(said.decode(errors="ignore")) if callable(lines) else lines).encode()
            rest = wanted[len(said) :] if wanted.startswith(said) else b""
            row = np.array([len(each) * rest.startswith(each) for each in self._spellings], float)
            row[avoided], row[self._end] = 0, 0.5
            return row

        self._runner.logits_after = logits_after
        options = {"temperature": 0, "max_tokens": 300} | options
        number = self._driver.submit(request(chat, **options))
        self._driver.finish()
        self.chunks = self._driver.chunks[number]
        return self._driver.result(number)

    @property
    def pieces(self):
        """The last answer's calls, as a reader of its stream has them."""
        return Chunk.join([Chunk(""), *self.chunks]).calls


actor = functools.cache(Actor)
