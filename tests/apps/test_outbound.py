"""The policy alone: nothing here opens a connection."""

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from wasmllm.apps.outbound import AllowedHosts, upgrade
from wasmllm.errors import ConfigError


def hosts(*entries):
    return AllowedHosts((entry, entry) for entry in entries)


@pytest.mark.parametrize(
    ("entry", "allowed", "denied"),
    [
        (
            "https://a.test",
            "https://a.test/x https://A.TEST:443",
            "http://a.test https://a.test:444 https://a.test:0 https://b.a.test https://a.test.b",
        ),
        (" HTTP://A.test/ ", "http://a.test:80", "https://a.test:80"),
        (
            "https://*.a.test",
            "https://b.a.test https://c.b.a.test",
            "https://a.test https://ba.test",
        ),
        ("*://a.test:*", "http://a.test:1 https://a.test", "http://b.test"),
        ("https://*", "https://a.test https://192.0.2.1", "https://a.test:8443 http://a.test"),
        ("http://a.test:8000..8002", "http://a.test:8001", "http://a.test:8002"),
        ("http://192.0.2.0/28", "http://192.0.2.15", "http://192.0.2.16 http://192.0.2.1.test"),
        ("http://192.0.2.1:81", "http://192.0.2.1:81", "http://3221225985:81"),
        ("http://[2001:db8::1]:81", "http://[2001:db8:0::1]:81", "http://[2001:db8::2]:81"),
        ("http://2001:db8::/64:81", "http://[2001:db8::9]:81", "http://192.0.2.1:81"),
        ("https://bücher.test", "https://xn--bcher-kva.test", "https://bucher.test"),
        ("http://self", "", "http://self http://a.test"),
        ("*://*:*", "http://a.test:5 https://[2001:db8::1] http://other.spin.internal", ""),
        ("http://*.spin.internal", "http://a.spin.internal", "http://spin.internal http://a.test"),
    ],
)
def test_an_entry_allows_exactly_its_hosts(entry, allowed, denied):
    verdicts = {url: hosts(entry).allows(httpx.URL(url)) for url in f"{allowed} {denied}".split()}
    assert [url for url, verdict in verdicts.items() if verdict] == allowed.split()


def test_only_self_or_any_host_allows_the_apps_own_routes():
    entries = ["http://self", "https://self.alt", "*://*:*", "http://a.test", "redis://*:*"]
    assert [hosts(entry).allows_self for entry in entries] == [True, True, True, False, False]
    assert not hosts().allows_self


def test_the_older_key():
    old = hosts(*upgrade(["a.test", "https://b.test:81/"]))
    urls = ["http://a.test", "https://a.test", "http://b.test:81", "https://b.test"]
    assert [old.allows(httpx.URL(url)) for url in urls] == [True, True, True, False]
    assert hosts(*upgrade(["insecure:allow-all"])).allows(httpx.URL("http://c.test:5"))


def test_what_is_not_served_is_reported():
    assert "is not honoured" in hosts("redis://a.test").notices[0]


def test_a_variables_value_is_neither_needed_nor_shown():
    assert not AllowedHosts([("https://{{ host }}", "https://")]).allows(
        httpx.URL("https://a.test")
    )
    with pytest.raises(ConfigError, match="url") as raised:
        AllowedHosts([("{{ url }}", "https://user:secret@a.test")])
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize(
    "entry",
    ["", "*", "a.test", "https://a.test/x", "https://a.*.test", "*://a.test", "http://a:65536"],
)
def test_a_malformed_entry_is_refused(entry):
    with pytest.raises(ConfigError, match="is not an outbound host"):
        hosts(entry)


@given(st.text("ab1.:/[]%@é\\- ", max_size=12))
def test_an_entry_without_a_wildcard_never_allows_another_name(rest):
    try:
        policy = hosts(f"http://{rest}")
    except ConfigError:
        policy = hosts()
    assert not policy.allows(httpx.URL("http://other.test"))
