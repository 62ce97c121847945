import codecs

import pytest

from wasmllm.config.runtime import load_runtime_config
from wasmllm.errors import ConfigError

SAMPLE = """\
# Modèles
[llm_compute]
type = "local"
models_dir = "mes modèles"

[models."llama2-chat"]
path = "../smol"
dtype = "half"

[tenants.shop]
weight = 2
"""


def load(tmp_path, content, **options):
    file = tmp_path / "runtime config.toml"
    file.write_bytes(content.encode() if isinstance(content, str) else content)
    return load_runtime_config(file, **options)


@pytest.mark.parametrize(
    "content",
    [
        SAMPLE,
        SAMPLE.replace('"local"', '"spin"'),
        SAMPLE.replace("\n", "\r\n"),
        SAMPLE.encode("utf-8-sig"),
        SAMPLE.replace("\n", "\r\n").encode("utf-16"),
        codecs.BOM_UTF16_BE + SAMPLE.encode("utf-16-be"),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, content):
    config = load(tmp_path, content)
    assert config.models_dir == tmp_path / "mes modèles"
    assert config.resolve(config.model("llama2-chat").path) == tmp_path / "../smol"
    assert config.model("llama2-chat").precision.dtype == "float16"
    assert (config.tenant("shop").weight, config.tenant("other").weight) == (2, 1)


def test_flags_apply_to_every_model(tmp_path):
    config = load(tmp_path, SAMPLE, overrides={"dtype": "float"})
    assert {config.model(name).precision.dtype for name in ("llama2-chat", "any")} == {"float32"}


def test_models_live_under_the_state_directory_by_default(tmp_path):
    assert load(tmp_path, "state_dir = 's'").models_dir == tmp_path / "s/ai-models"
    assert load(tmp_path, "state_dir = 's'", state_dir=tmp_path).models_dir.parent == tmp_path


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("[modles.a]", "unknown key `modles`; did you mean `models`"),
        ("[models.a]\nquantise = 'int8'", "`models.a.quantise`; did you mean `quantize`"),
        ("[llm_compute]\nmodel_dir = 'm'", "did you mean `models_dir`"),
        ("[llm_compute]\ntype = 'spinn'", "`llm_compute.type` cannot be 'spinn'; did you mean"),
        ("[models.a]\ndtype = 'flaot32'", "did you mean `float32`"),
        ("[models.a]\nmax_batch_size = 0", "`models.a.max_batch_size` must be a whole number, at"),
        ("[models.a]\nmax_batch_size = '8'", "must be a whole number"),
        ("[tenants.a]\nweight = nan", "`tenants.a.weight` must be a number"),
        ("[models]\na = 'path'", "`models.a` must be a table"),
        ("[models.a]\npath = 'a'\nhub = 'b/c'", "keep one"),
        ("[models.a]\nmax_input_tokens = 8\nmax_total_tokens = 8", "no room"),
        ("[models.a]\nmax_batch_size = 8\nmax_concurrent_requests = 4", "never be reached"),
        ("[models.a", "not valid TOML"),
        ("a = " + "[" * 5000, "nested too deeply|not valid TOML"),
        (b"\n# caf\xe9", "line 2: not valid UTF-8"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_mistakes_name_the_key_and_the_remedy(tmp_path, content, words):
    with pytest.raises(ConfigError, match=words):
        load(tmp_path, content)


def test_a_missing_file(tmp_path):
    with pytest.raises(ConfigError, match=r"cannot read .*nowhere"):
        load_runtime_config(tmp_path / "nowhere")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (f"{SAMPLE}```", "line 12 is a Markdown fence"),
        (SAMPLE.replace(" = ", "\u00a0= "), "line 3, column 5 has a no-break space"),
    ],
)
def test_what_a_page_leaves_in_pasted_text_is_named(tmp_path, content, message):
    with pytest.raises(ConfigError, match=message):
        load(tmp_path, content)
