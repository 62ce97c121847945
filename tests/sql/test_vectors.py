"""sqlite-vec on a guest's connection, used well and used badly."""

import random
from contextlib import suppress

import numpy as np
import pytest

from wasmllm.sql.connection import StateError

TABLE = "CREATE VIRTUAL TABLE v USING vec0(a float[4], name text, +note text, chunk_size=8)"
FILL = "INSERT INTO v (a, name, note) SELECT '[1,2,3,4]', 'a long enough name', 'n' FROM "
FILL += "json_each('[1,2,3,4,5,6,7,8,9,10]')"
USES = [
    "SELECT * FROM v",
    "SELECT * FROM v WHERE rowid = 2",
    "SELECT * FROM v WHERE a MATCH '[1,1,1,1]' AND k = 9",
    "SELECT * FROM v WHERE a MATCH '[1,1,1,1]' AND k = 3 AND name > 'a' AND rowid IN (1, 9)",
    "UPDATE v SET a = '[0,0,0,0]', name = 'other' WHERE rowid = 9",
    "DELETE FROM v WHERE rowid < 9",
    FILL,
]
ODD = ["NULL", "-1", "1 << 31", "1 << 62", "x''", "x'01'", "zeroblob(100000)", "'['", "'[1e999]'"]
ODD += ["'[1,2]'", "vec_bit(x'ff')", "vec_int8('[1]')", "'[]'", "3"]


def test_the_nearest_are_the_exact_ones(open_app):
    sql, generator = open_app().connect(), np.random.default_rng(0)
    vectors = generator.standard_normal((2000, 48), np.float32)
    sql("CREATE VIRTUAL TABLE v USING vec0(a float[48], small int8[2])")
    sql(
        "INSERT INTO v (rowid, a, small) SELECT key, substr(?, 1 + 192 * key, 192), "
        "vec_int8('[1, 2]') FROM json_each(?)",
        vectors.tobytes(),
        str(list(range(2000))),
    )
    for query in generator.standard_normal((5, 48), np.float32):
        found = sql("SELECT rowid FROM v WHERE a MATCH ? AND k = 10", query.tobytes())
        exact = np.argsort(np.linalg.norm(vectors - query, axis=1))[:10]
        assert [rowid for (rowid,) in found] == exact.tolist()
    sql("VACUUM"), sql("DROP TABLE v")


def test_it_reads_no_file_and_is_within_the_limits(open_app):
    app = open_app(host_memory_mib=16, database_mib=4)
    sql = app.connect()
    for statement in ("SELECT vec_npy_file(?)", "SELECT * FROM vec_npy_each(?)"):
        with pytest.raises(StateError, match="no such"):
            sql(statement, str(app.store_file))
    sql("CREATE VIRTUAL TABLE wide USING vec0(a float[8192], chunk_size=4096)")
    sql("CREATE VIRTUAL TABLE temp.many USING vec0(a float[384], chunk_size=8)")
    for table, size in (("wide", 32768), ("many", 1536)):
        endless = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i FROM n)"
        with pytest.raises(StateError, match=r"limits\.(host_memory|database)_mib"):
            sql(f"INSERT INTO {table} (a) {endless} SELECT zeroblob({size}) FROM n")


def test_a_query_that_crashes_sqlite_vec_is_only_an_error(open_app):
    app = open_app()
    sql, beside = app.connect(), app.connect()
    sql(TABLE), sql(FILL), beside("BEGIN"), beside("DELETE FROM v WHERE rowid = 1")
    guest = app.guest()
    for _ in range(3):
        with pytest.raises(StateError, match="statement crashed"):
            app.connect(guest)(f"{USES[2]} AND name > ?", None)
    with pytest.raises(StateError, match="3 times"):
        app.connect(guest)
    beside("COMMIT")
    assert sql("SELECT count(*) FROM v") == [(9,)]


@pytest.mark.parametrize("seed", range(3))
def test_damaged_tables_and_odd_arguments_reach_nobody_else(open_app, seed):
    app, chance = open_app(), random.Random(seed)
    beside, guest = app.connect(), app.guest()
    beside("CREATE TEMP TABLE mine AS SELECT 1"), beside(TABLE), beside(FILL)
    functions = beside("SELECT name, narg FROM pragma_function_list WHERE name GLOB 'vec_*'")
    columns = beside(
        "SELECT t.name, c.name FROM sqlite_master AS t, pragma_table_info(t.name) AS c "
        "WHERE t.name GLOB 'v_*'"
    )
    for _ in range(60):
        (table, column), (function, count) = chance.choice(columns), chance.choice(functions)
        damage = [f"UPDATE {table} SET {column} = {chance.choice(ODD)}", f"DROP TABLE {table}"]
        call = f"SELECT {function}({', '.join(chance.choices(ODD, k=count))})"
        sql = app.connect(guest)
        for statement in ("BEGIN", chance.choice(damage), *chance.sample(USES, 3), call):
            with suppress(StateError):
                sql(statement)
        sql.connection.close()
    assert beside("SELECT count(*) FROM mine, v WHERE vec_length(a) = 4") == [(10,)]
