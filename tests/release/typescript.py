"""The TypeScript SDK's public names, read from its source: exports, and their members."""

import re

_COMMENT = re.compile(r"/\*[\s\S]*?\*/|(?<!\S)//.*")
_NAMESPACE = re.compile(r'^export \* as (\w+) from "(.*)\.js";', re.MULTILINE)
_PASSED_ON = re.compile(r'^export (?:type )?\{([^}]*)\}(?: from "(.*)\.js")?;', re.MULTILINE)
_DECLARED = re.compile(r"^export (?:async )?\w+\*? (\w+)", re.MULTILINE)
_MEMBER = re.compile(
    r"^  (?:(?:async|get|override|readonly|static) )*\*?(\w+)\??[(<:]", re.MULTILINE
)


def typescript_names(source):
    """Facts, as surface.py has them. The first release has no such folder."""
    facts = {}
    for namespace, module in _NAMESPACE.findall(_read(source / "index")) if source.exists() else ():
        for name, text in _exports(source / module):
            path = f"typescript > {namespace}.{name}"
            body = re.search(rf"(?ms)^(?:export )?(?:class|interface) {name}\b.*?^\}}", text)
            members = _MEMBER.findall(body[0]) if body else ()
            facts |= dict.fromkeys([path, *(f"{path} > .{member}" for member in members)], True)
    return facts


def _exports(module):
    """Each name, with the text of the file that declares it."""
    text = _read(module)
    yield from ((name, text) for name in _DECLARED.findall(text))
    for names, origin in _PASSED_ON.findall(text):
        declaring = _read(module.parent / origin) if origin else text
        yield from ((name, declaring) for name in re.findall(r"\w+", names))


def _read(module):
    return _COMMENT.sub("", module.with_suffix(".ts").read_text("utf-8"))
