import pytest

from wasmllm.config.runtime import load_runtime_config
from wasmllm.errors import ConfigError


def load(tmp_path, text):
    (tmp_path / "config.toml").write_text(text)
    return load_runtime_config(tmp_path / "config.toml")


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ('log_dir = "logs"', "log_dir"),
        ("outbound_http.max_connections = 4", "outbound_http"),
        ('[[client_tls]]\nhosts = ["a"]', "client_tls"),
        (
            'sqlite_database.a = { type = "spin", allow_attach_file = true }',
            "sqlite_database.a.allow_attach_file",
        ),
    ],
)
def test_a_key_of_spins_that_is_not_honoured_is_reported(tmp_path, text, key):
    [notice] = load(tmp_path, text).notices
    assert f"`{key}` is not honoured" in notice


def test_spins_other_names(tmp_path):
    config = load(tmp_path, 'max_instance_memory = 67108864\n[[config_provider]]\ntype = "env"')
    assert config.tables.limits.instance_memory_mib == 64
    assert config.tables.variables_provider[0].prefix == "SPIN_VARIABLE"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('outbound_networking.block_networks = ["private"]', "cannot be enforced"),
        ("max_instance_memory = 1\nlimits.instance_memory_mib = 1", "keep one"),
        ('key_value_store.a = { type = "spin", pth = "a.db" }', "did you mean `path`"),
        ('key_value_store.a = { type = "radis" }', "did you mean `redis`"),
    ],
)
def test_refusals(tmp_path, text, message):
    with pytest.raises(ConfigError, match=message):
        load(tmp_path, text)
