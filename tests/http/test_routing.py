from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from wasmllm.config.manifest import Manifest
from wasmllm.errors import ConfigError
from wasmllm.http.routing import Router

ROUTES = ["/...", "/a/...", "/a/b/...", "/a", "/a/b/c", "/u/:id", "/u/me", "/u/:User_id/p/..."]


def app(patterns, name="app", base="/"):
    return Manifest(Path(), name, base, {}, {}, [(pattern, "main") for pattern in patterns], [])


@given(st.permutations(ROUTES))
def test_the_most_specific_route_wins_in_any_order(routes):
    expected = {
        "/": "/...",
        "/ab": "/...",
        "/a": "/a",
        "/a/": "/a",
        "/a/x": "/a/...",
        "/a/b": "/a/b/...",
        "/a/b/c": "/a/b/c",
        "/a/b/c/d": "/a/b/...",
        "/a%2Fb": "/...",
        "/u/me": "/u/me",
        "/u/7": "/u/:id",
        "/u": "/...",
        "/u/me/p": "/u/:User_id/p/...",
    }
    router = Router([app(routes)])
    assert {path: router.find("", path).route.pattern for path in expected} == expected


@pytest.mark.parametrize(
    ("path", "info"), [("", ""), ("/", "/"), ("/x/y", "/x/y"), ("/x%20/", "/x%20/")]
)
def test_headers_describe_the_match_as_spins_do(path, info):
    router = Router([app(ROUTES, base="/base/")])
    path = f"/base/u/7/p{path}"
    assert {name: value.decode() for name, value in router.find("", path).headers(path)} == {
        "spin-path-info": info,
        "spin-matched-route": "/base/u/:User_id/p/...",
        "spin-base-path": "/",
        "spin-raw-component-route": "/u/:User_id/p/...",
        "spin-component-route": "/u/:User_id/p",
        "spin-path-match-user-id": "7",
    }
    assert router.find("", "/u/7") is None


DOTTED = ["/f/:all", "/f/:name.:ext", "/f/:name.json", "/f/logo.:ext", "/g/:name.*", "/v1.0/..."]


@given(st.permutations(DOTTED))
def test_a_name_before_a_dot_ends_at_the_first_dot(routes):
    router = Router([app(routes)])

    def matched(path):
        if mount := router.find("", path):
            headers = {name: value.decode() for name, value in mount.headers(path)}
            parts = [value for name, value in headers.items() if name.startswith("spin-path-")]
            return mount.pattern, *parts

    assert matched("/f/notes") == ("/f/:all", "", "notes")
    assert matched("/f/a.tar.gz") == ("/f/:name.:ext", "", "a", "tar.gz")
    assert matched("/f/a.json") == ("/f/:name.json", "", "a")
    assert matched("/f/a.b.json") == ("/f/:name.:ext", "", "a", "b.json")
    assert matched("/f/logo.json") == ("/f/logo.:ext", "", "json")
    assert matched("/g/a.b/c") == ("/g/:name.*", "/b/c", "a")
    assert matched("/v1.0/x") == ("/v1.0/...", "/x")
    assert [matched(path) for path in ("/f/a/b.c", "/g/a", "/v1x0")] == [None] * 3


def test_a_host_name_picks_one_app_and_the_first_app_wins_a_clash():
    router = Router([app(["/...", "/one"], "first"), app(["/...", "/two"], "My_Shop")])

    def owner(host, path):
        return router.find(host, path).app.name

    assert [owner("localhost:3000", path) for path in ("/", "/two")] == ["first", "My_Shop"]
    assert owner("my-shop.localhost:3000", "/one") == "My_Shop"
    assert owner("first.example.com", "/two") == "first"
    shadowed = [(m.app.name, m.pattern) for m in router.mounts if router.is_shadowed(m)]
    assert shadowed == [("My_Shop", "/...")]


def test_a_name_in_any_script_has_the_host_name_that_a_browser_would_send():
    names = ["商店", "支持", "café"]
    router = Router([app(["/..."], name) for name in names])
    hosts = [f"{name}.localhost".encode("idna").decode() for name in names]
    assert [router.find(host, "/").app.name for host in hosts] == names


@pytest.mark.parametrize(
    ("apps", "says"),
    [
        ([app(["/.../a"])], "malformed at `...`"),
        ([app(["/a/:"])], "malformed at `:`"),
        ([app(["/a"]), app(["/b"])], "two apps are called"),
    ],
)
def test_mistakes_are_refused_at_start(apps, says):
    with pytest.raises(ConfigError, match=says):
        Router(apps)
