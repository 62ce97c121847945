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
