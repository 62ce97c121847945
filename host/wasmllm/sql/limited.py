"""`UPDATE` and `DELETE` with a `LIMIT`, which Debian's SQLite has and apsw's was built without.

SQLite's own support turns one into `WHERE key IN (SELECT key ... LIMIT n)`, and so does this. It
sees only text that SQLite has parsed up to that clause and then refused, so it cannot change what
any other statement means.
"""

import re
from dataclasses import dataclass
from operator import itemgetter

import apsw

from wasmllm.sql.parameters import numbered_tokens

_REFUSAL = re.compile(r'near "(order|limit)": syntax error', re.IGNORECASE)
_CLAUSES = ("UPDATE", "DELETE", "SET", "FROM", "WHERE", "RETURNING", "ORDER", "LIMIT")
_OTHER_VERBS = ("SELECT", "VALUES", "INTO", "CREATE")
_ROWID_NAMES = ("rowid", "_rowid_", "oid")


@dataclass(frozen=True)
class _Token:
    before: str
    """The spaces and comments."""
    text: str
    keyword: str
    """In capitals, unless it is in brackets."""


def rewrite(connection: apsw.Connection, text: str, error: apsw.Error) -> str:
    """`text` with its first statement in a form that SQLite takes. Otherwise raises an error."""
    if not _REFUSAL.fullmatch(str(error)):
        raise error
    tokens, rest = _first_statement(text)
    clauses = _clauses(tokens)
    if not clauses.keys() & {"ORDER", "LIMIT"} or not _is_whole(connection, clauses):
        raise error
    if "LIMIT" not in clauses:
        raise apsw.SQLError("ORDER BY without LIMIT on UPDATE or DELETE")
    is_update = "UPDATE" in clauses
    named = clauses["UPDATE" if is_update else "FROM"]
    target = named[3:] if named[1].keyword == "OR" else named[1:]
    # The target is [schema .] name [AS alias] [INDEXED BY index | NOT INDEXED].
    words = [token.text for token in target] + [""]
    start = 2 if words[1] == "." else 0
    table, columns = _table(connection, "".join(words[:start]), words[start])
    alias_at = start + 2 if words[start + 1].upper() == "AS" else start
    alias, hint = words[alias_at], target[alias_at + 1 :]
    key = ", ".join(f"{alias}.{column}" for column in columns)
    part = {word: _joined(clause) for word, clause in clauses.items()}
    rows = f"SELECT {key} FROM {table} AS {alias} {_joined(hint)}"
    condition, also = part.get("WHERE", ""), ""
    if is_update and "FROM" in clauses:
        rows += f",{_joined(clauses['FROM'][1:])}"
        also = f"({_joined(clauses['WHERE'][1:])}) AND" if condition else ""
        condition += f" GROUP BY {key}"
    else:
        part[named[0].keyword] = _joined(named[: len(named) - len(hint)])
    rows += f" {condition} {part.pop('ORDER', '')} {part.pop('LIMIT')}"
    part.pop("WHERE", None)
    returning = part.pop("RETURNING", "")
    return f"{' '.join(part.values())} WHERE {also} ({key}) IN ({rows}) {returning}{rest}"


def _first_statement(text: str) -> tuple[list[_Token], str]:
    """Each parameter is given its number, since the clauses will change places."""
    tokens: list[_Token] = []
    depth = end = 0
    for match, number in numbered_tokens(text):
        word = match[0] if number is None else f"?{number}"
        if match["blank"] or (word == ";" and not tokens):
            continue
        if word == ";":
            return tokens, text[match.start() :]
        depth += (word == "(") - (word == ")")
        if depth < 0:
            raise apsw.SQLError('near ")": syntax error')
        keyword = word.upper() if word.isascii() and not depth else ""
        tokens.append(_Token(text[end : match.start()], word, keyword))
        end = match.end()
    return tokens, ""


def _clauses(tokens: list[_Token]) -> dict[str, list[_Token]]:
    """Each with its keyword, after what precedes the verb. Empty for other kinds of statement."""
    clauses: dict[str, list[_Token]] = {"": []}
    current, previous = "", ""
    for token in tokens:
        word = token.keyword
        if not current and word in _OTHER_VERBS:
            return {}
        if word in _CLAUSES and previous != "DISTINCT":  # As in `IS DISTINCT FROM`.
            if current:
                is_in_place = _CLAUSES.index(word) > _CLAUSES.index(current)
            else:
                is_in_place = word in ("UPDATE", "DELETE")
            if not is_in_place:
                return {}
            current = word
        clauses.setdefault(current, []).append(token)
        previous = word
    return clauses


def _is_whole(connection: apsw.Connection, clauses: dict[str, list[_Token]]) -> bool:
    """Whether it is a statement without its last clauses."""
    kept = (_joined(clause) for word, clause in clauses.items() if word not in ("ORDER", "LIMIT"))
    cursor = connection.cursor()
    cursor.exec_trace = lambda *_: False  # So that it is only compiled.
    try:
        cursor.execute(" ".join(kept))
    except (apsw.ExecTraceAbort, apsw.BindingsError):
        return True
    except apsw.SQLError as error:
        return not re.search("syntax error|incomplete input", str(error))
    return False


def _table(connection: apsw.Connection, within: str, name: str) -> tuple[str, list[str]]:
    """Its name, which no `WITH` can hide, and the columns that tell its rows apart."""
    found = connection.execute(f"PRAGMA {within}table_list({name})").fetchall()
    if not found:
        raise apsw.SQLError(f"no such table: {within}{name}")
    home, _, kind, _, lacks_rowid, *_ = min(found, key=lambda row: row[0] != "temp")
    columns = connection.execute(f"PRAGMA {_quoted(home)}.table_xinfo({name})").fetchall()
    if lacks_rowid:
        key = [_quoted(row[1]) for row in sorted(columns, key=itemgetter(5)) if row[5]]
    else:
        taken = {str(row[1]).lower() for row in columns}
        key = [each for each in _ROWID_NAMES if each not in taken][:1]
    if kind == "view" or not key:
        raise apsw.SQLError(
            f"{name} has no rowid, which LIMIT needs on UPDATE and DELETE; "
            "write `WHERE key IN (SELECT key ... LIMIT n)`"
        )
    return f"{_quoted(home)}.{name}", key


def _joined(tokens: list[_Token]) -> str:
    return "".join(token.before + token.text for token in tokens)


def _quoted(name: object) -> str:
    return '"' + str(name).replace('"', '""') + '"'


def run_script(connection: apsw.Connection, script: str) -> None:
    """Any number of statements, without parameters."""
    done, refused_at = 0, None

    def count(_: apsw.Cursor, statement: str, __: object) -> bool:
        nonlocal done
        done += len(statement)
        return True

    while True:
        cursor = connection.cursor()
        cursor.exec_trace = count
        try:
            for _ in cursor.execute(script[done:]):
                pass  # A statement runs only once the rows of the one before have been read.
            return
        except apsw.SQLError as error:
            if refused_at == done:
                raise
            script, refused_at = script[:done] + rewrite(connection, script[done:], error), done
