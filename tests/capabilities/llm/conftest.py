import pytest

from tests.support.hub import MINILM, SMOL, snapshot
from tests.support.scripts import open_host
from tests.support.tiny_models import copy_model, tiny_model

TENANTS = """
[tenants.few-contexts]
max_contexts = 3

[tenants.few-tokens]
tokens_per_minute = 100

[tenants.one-at-a-time]
max_concurrent_requests = 1
"""


@pytest.fixture(scope="session")
def host(tmp_path_factory):
    directory = tmp_path_factory.mktemp("llm")
    (directory / "broken").mkdir()
    (directory / "broken" / "config.json").write_text('{"model_type": "llama"')
    bare = copy_model("bert", directory / "bare")
    (bare / "modules.json").unlink()
    models = {
        "bare-encoder": bare,
        "reranker": tiny_model("bert-reranker"),
        "smol": snapshot(SMOL),
        "minilm": snapshot(MINILM),
        "tiny": {"path": tiny_model("llama"), "max_input_tokens": 400},
        "sentencepiece": tiny_model("llama-sentencepiece"),
        "broken": directory / "broken",
    }
    with open_host(directory, models, TENANTS) as opened:
        yield opened
