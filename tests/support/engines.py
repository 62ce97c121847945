"""Engines and back ends, driven as a worker or a host would."""

import os
from collections import defaultdict

import psutil

from wasmllm.backends import open_backend
from wasmllm.config.models import ModelSettings
from wasmllm.config.runtime import load_runtime_config
from wasmllm.engine.generating import GeneratorEngine
from wasmllm.engine.limits import GeneratorLimits
from wasmllm.errors import InferenceError
from wasmllm.inference import (
    Chunk,
    Completion,
    GenerateRequest,
    Options,
    Outcome,
    Progress,
    Text,
    Tokens,
)
from wasmllm.models.loading import load_model
from wasmllm.store.catalog import ModelSource


def load(path, threads=1, **settings):
    return load_model(ModelSource(path=path), ModelSettings(**settings).precision, threads)


def request(prompt="Once upon a time", *, model="model", tenant="shop", **options):
    prompt = Text(prompt) if isinstance(prompt, str) else prompt
    return GenerateRequest(model=model, tenant=tenant, prompt=prompt, options=Options(**options))


def greedy(prompt, max_tokens, tenant="shop"):
    return request(Tokens(tuple(prompt)), tenant=tenant, max_tokens=max_tokens, temperature=0)


class Driver:
    """Runs an engine in this process, and keeps what it said of each request."""

    def __init__(self, model, *, weights=None, speculate=False, draft=None, clock=float, **limits):
        """By default no time passes, so that a test's batches are the same in every run."""
        defaults = {
            "max_input_tokens": 400,
            "max_total_tokens": 512,
            "max_batch_size": 32,
            "max_batch_prefill_tokens": 256,
            "kv_pages": 512,
        }
        limits = GeneratorLimits(**defaults | limits)
        self.engine = GeneratorEngine(
            model, limits, weights or {}, speculate=speculate, draft=draft, clock=clock
        )
        self.chunks = defaultdict(list)
        self.endings = {}
        self.submitted = 0
        self.steps = 0

    def submit(self, request):
        self.submitted += 1
        try:
            self._record(self.engine.add(self.engine.prepare(self.submitted, request)))
        except InferenceError as error:
            self.endings[self.submitted] = error
        return self.submitted

    def step(self, read=True):
        self.steps += 1
        self._record(self.engine.step(), read)
        self.engine.work_ahead()  # It must be harmless between any two steps.

    def finish(self):
        while self.engine.has_work:
            self.step()

    def tokens(self, number):
        return Chunk.join(self.chunks[number]).tokens

    def result(self, number):
        ending = self.endings[number]
        if isinstance(ending, InferenceError):
            raise ending
        if not isinstance(ending, Outcome):
            return ending
        return Completion.of(self.chunks[number], ending)

    def run(self, request):
        number = self.submit(request)
        self.finish()
        return self.result(number)

    def _record(self, events, read=True):
        for number, news in events:
            assert number not in self.endings, "news came after the ending"
            if not isinstance(news, Progress):
                self.endings[number] = news
            elif news.chunk is not None:
                self.chunks[number].append(news.chunk)
                if read:
                    self.engine.acknowledge(number, len(news.chunk.tokens))


def backend_from(directory, toml):
    file = directory / "runtime-config.toml"
    file.write_text(toml)
    return open_backend(load_runtime_config(file, state_dir=directory / "state"))


def worker_processes(parent=None):
    """The live workers that a process started, oldest first; by default, those of this test."""
    found = []
    for child in psutil.Process(parent).children():
        try:
            is_ours = parent or _test_of(child.environ()) == _test_of(os.environ)
            if is_ours and "wasmllm.engine.worker" in child.cmdline():
                found.append(child)
        except psutil.Error:
            continue
    return sorted(found, key=lambda child: (child.create_time(), child.pid))


def _test_of(environment):
    """Fixtures with a wider scope keep workers of their own in this process."""
    return environment.get("PYTEST_CURRENT_TEST", "").rpartition(" ")[0]
