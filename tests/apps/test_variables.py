import codecs

import pytest

from tests.support.apps import write_manifest
from wasmllm.apps.variables import expand, read_flags, resolve
from wasmllm.config.manifest import load_manifest
from wasmllm.config.runtime import load_runtime_config
from wasmllm.errors import ConfigError


def token(folder, declaration="required = true", providers="", **flags):
    manifest = write_manifest(folder / "spin.toml", top=f"variables.token = {{ {declaration} }}")
    (folder / "config.toml").write_text(providers)
    config = load_runtime_config(folder / "config.toml")
    return resolve(load_manifest(manifest), config, flags, [folder])["token"]


def test_each_source_beats_the_one_before(tmp_path, monkeypatch):
    default = 'default = "default"'
    assert token(tmp_path, default) == "default"
    (tmp_path / ".env").write_text("SPIN_VARIABLE_TOKEN=dotenv")
    assert token(tmp_path, default) == "dotenv"
    monkeypatch.setenv("SPIN_VARIABLE_TOKEN", "")
    assert token(tmp_path, default) == ""
    static = '[[variables_provider]]\ntype = "static"\nvalues.token = "static"\n'
    assert token(tmp_path, default, static) == "static"
    (tmp_path / "other.env").write_text("SHOP_TOKEN=provider")
    both = '[[variables_provider]]\ntype = "env"\nprefix = "SHOP"\ndotenv_path = "other.env"\n'
    assert token(tmp_path, default, both + static) == "provider"
    assert token(tmp_path, default, static, token="flag") == "flag"
    scoped = {"app.token": "own", "token": "flag", "other.token": "theirs"}
    assert token(tmp_path, default, static, **scoped) == "own"


@pytest.mark.parametrize(
    ("saved", "value"),
    [
        (codecs.BOM_UTF8 + "SPIN_VARIABLE_TOKEN=é b\r\n".encode(), "é b"),
        ("SPIN_VARIABLE_TOKEN=é\r\n".encode("utf-16"), "é"),
        (b'# note\n\nexport SPIN_VARIABLE_TOKEN = "a\\nb # c" # d', "a\nb # c"),
        (b"SPIN_VARIABLE_TOKEN=a=b#c", "a=b#c"),
        (b"PART=a\nSPIN_VARIABLE_TOKEN=${PART}b", "ab"),
        (b"SPIN_VARIABLE_TOKEN='${PART}'", "${PART}"),
        (b"another program's line\nSPIN_VARIABLE_TOKEN=a", "a"),
    ],
)
def test_dotenv_files_as_people_write_them(tmp_path, saved, value):
    (tmp_path / ".env").write_bytes(saved)
    assert token(tmp_path) == value


def test_a_broken_line_is_named_but_not_shown(tmp_path):
    (tmp_path / ".env").write_text('A=1\n\nSPIN_VARIABLE_TOKEN="secret\n')
    with pytest.raises(ConfigError, match=r"\.env, line 3: ") as raised:
        token(tmp_path)
    assert "secret" not in str(raised.value).replace(str(tmp_path), "")


def test_substitution_cannot_grow_without_end(tmp_path):
    (tmp_path / ".env").write_text("GROWING=x\n" + "GROWING=${GROWING}${GROWING}\n" * 64)
    with pytest.raises(ConfigError, match="over 64 KiB"):
        token(tmp_path)


def test_a_missing_value_and_an_unserved_provider(tmp_path):
    with pytest.raises(ConfigError, match=r"--variable token=VALUE.*SPIN_VARIABLE_TOKEN"):
        token(tmp_path)
    vault = '[[variables_provider]]\ntype = "vault"\nmount = "secret"'
    with pytest.raises(ConfigError, match="`vault` is not served"):
        token(tmp_path, 'default = "wrong"', vault)
    assert token(tmp_path, providers=vault, token="flag") == "flag"


def test_flags(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in {"a.toml": 'a = "1"', "b.json": '{"b": "2"}', "c.txt": "3"}.items():
        (tmp_path / name).write_text(text)
    flags = ["a=0", "@a.toml", "@b.json", "c=@c.txt", "d=x=y"]
    assert read_flags(flags) == {"a": "1", "b": "2", "c": "3", "d": "x=y"}
    for wrong in ("name", "@c.txt", "@missing.json"):
        with pytest.raises(ConfigError):
            read_flags([wrong])


def test_templates():
    values = {"a": "{{ b }}", "b": "2"}
    assert expand("{{a}}-{{  b }}}}", values) == "{{ b }}-2}}"
    with pytest.raises(ConfigError, match="`aa` is not under"):
        expand("{{ aa }}", values)
    with pytest.raises(ConfigError, match="never closed"):
        expand("{{ a", values)
