import pytest

from wasmllm.sandbox import wit
from wasmllm.sandbox.versions import family

USER = """
package a:user@1.0.0;
world ignored { import one; export inline: interface { f: func(); } }
interface one {
    use b:base/shapes@0.2.0-draft.{circle as round};  // interface not-this {}
    /* nor { this */
    @since(version = 1.0.0)
    %list: func(%type: later, shape: borrow<round>,) -> result<_, tuple<u8, option<string>>>;
    type later = list<%record>;
    record %record { DNS-name: string }
}
"""
BASE = """
package b:base@0.2.0-draft;
interface shapes {
    resource circle { constructor(r: f64); unit: static func() -> circle; grow: func() -> result; }
}
"""


def test_signatures_resolve_across_packages_and_ahead_of_declarations():
    found = {
        name: str(signature())
        for interface in wit.parse([USER, BASE]).values()
        for name, signature in interface.functions.items()
    }
    circle = "b:base/shapes@0.2.0-draft.circle"
    assert found == {
        "list": f"func(list<record {{DNS-name: string}}>, borrow<{circle}>)"
        " -> result<_, tuple<u8, option<string>>>",
        "[constructor]circle": f"func(f64) -> own<{circle}>",
        "[static]circle.unit": f"func() -> own<{circle}>",
        "[method]circle.grow": f"func(borrow<{circle}>) -> result<_, _>",
    }


@pytest.mark.parametrize(
    ("first", "second", "compatible"),
    [
        ("@0.2.0", "@0.2.12", True),
        ("@2.0.0", "@2.1.3", True),
        ("@0.2.0", "@0.3.0", False),
        ("@0.0.1", "@0.0.2", False),
        ("@0.2.0", "@0.2.0-rc-2023-11-10", False),
        ("@2.0.0", "", False),
    ],
)
def test_versions_are_compatible_by_semantic_versioning(first, second, compatible):
    assert (family(f"a:b/c{first}") == family(f"a:b/c{second}")) == compatible
