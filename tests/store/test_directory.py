"""What a config leaves to its class."""

from pathlib import Path

import pytest
import transformers

from tests.support.reference import load
from tests.support.tiny_models import copy_model, edit_json
from wasmllm.runners.native.architectures import _DECODERS, _ENCODERS
from wasmllm.store.directory import ModelDirectory


@pytest.mark.parametrize("model_type", _DECODERS | _ENCODERS)
def test_a_native_architecture_gets_the_context_of_its_class(model_type):
    config = {"model_type": model_type, "text_config": {"hidden_size": 2560}}
    expected = transformers.CONFIG_MAPPING[model_type]().get_text_config().max_position_embeddings
    assert ModelDirectory(Path(), config, (), {}, Path()).context_length == expected


def test_any_other_gets_it_from_transformers(tmp_path):
    path = copy_model("lfm2", tmp_path / "model")
    edit_json(path / "config.json", max_position_embeddings=None)
    assert load(path).context_length == transformers.Lfm2Config().max_position_embeddings > 2048
