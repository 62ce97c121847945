"""The worst that we know a guest can ask of WASI 0.3 and of Spin's async interfaces."""

from tests.soak.rows import (
    DISK_LIMIT,
    HANDLE_LIMIT,
    MEMORY_LIMIT,
    NUMBERS,
    Held,
    Long,
    Row,
    wasi_3,
)


def store(source):
    return wasi_3(f"store = await key_value.Store.open('default')\n{source}")


def sql(source):
    return wasi_3(f"db = await sqlite.Connection.open_async('default')\n{source}")


_LONG_KEYS = """
keys = [f'{n}' + 'a' * 2**16 for n in range(4)]
for key in keys: await store.set(key, b'')
"""
_ROWS = f"await db.execute_async('{NUMBERS} SELECT i FROM n LIMIT 20000', [])"
STATE = [
    Row(
        "large values, awaited",
        store(
            "for _ in range(10):\n  await store.set('a', bytes(2**21)), await store.get('a')\n"
            "  await store.exists('a'), await store.delete('a')"
        ),
    ),
    Row("an awaited value of 17 MiB", store("await store.set('a', bytes(17 << 20))"), MEMORY_LIMIT),
    Held(
        "streams of long keys",
        store(f"{_LONG_KEYS}while True: await drain(*await store.get_keys())"),
        count=8,
    ),
    Row(
        "streams of keys that nobody reads",
        store(f"{_LONG_KEYS}[await store.get_keys() for _ in range(2000)]"),
        MEMORY_LIMIT,
        seconds=5,
    ),
    Row(
        "5,000 awaited stores",
        wasi_3("[await key_value.Store.open('default') for _ in range(5000)]"),
        HANDLE_LIMIT,
    ),
    Held("streams of 20,000 rows", sql(f"while True: await drain(*({_ROWS})[1:])")),
    Row(
        "streams of rows that nobody reads",
        sql("[await db.execute_async('SELECT zeroblob(8000000)', []) for _ in range(99)]"),
        MEMORY_LIMIT,
        seconds=5,
    ),
    Row(
        "an awaited blob of 17 MB",
        sql("await db.execute_async('SELECT zeroblob(17000000)', [])"),
        MEMORY_LIMIT,
    ),
    Row(
        "an awaited temporary table",
        sql("await db.execute_async('CREATE TEMP TABLE big AS SELECT zeroblob(12000000)', [])"),
        DISK_LIMIT,
    ),
    Held(
        "1,000 endless queries, awaited at once",
        sql(
            f"text = '{NUMBERS} SELECT max(i) FROM n'\n"
            "await asyncio.gather(*(db.execute_async(text, []) for _ in range(1000)))"
        ),
        count=4,
    ),
    Row(
        "1,000 awaited connections",
        wasi_3("[await sqlite.Connection.open_async('default') for _ in range(1000)]"),
        MEMORY_LIMIT,
    ),
    Held(
        "counts and variables, awaited",
        sql(
            "while True:\n  await db.changes_async(), await db.last_insert_rowid_async()\n"
            "  await variables.get('upstream')"
        ),
        count=8,
    ),
    Row("an awaited name of 16 MiB", wasi_3("await variables.get('a' * 2**24)"), "no variable"),
]

_FILE = "file = await open_file('files/data')\n"
_CHANGING = """
folder = await open_file('files')
changes = [
    lambda: folder.create_directory_at('a'), lambda: folder.remove_directory_at('a'),
    lambda: folder.unlink_file_at('data'), lambda: folder.symlink_at('data', 'a'),
    lambda: folder.rename_at('data', folder, 'a'), lambda: folder.readlink_at('data'),
    lambda: folder.link_at(flags.PathFlags(0), 'data', folder, 'a'), lambda: file.set_size(2**60),
    lambda: file.write_via_stream(file.read_via_stream(0)[0], 2**60).read(),
    lambda: file.append_via_stream(file.read_via_stream(0)[0]).read(),
]
while True:
    for change in changes:
        try: await change()
        except Err: pass
"""
_ASKING = """
folder, path = await open_file('files'), (flags.PathFlags(0), './' * 2040 + 'data')
while True:
    await folder.stat_at(*path), await folder.metadata_hash_at(*path), await file.stat()
    await file.get_type(), await file.get_flags(), await file.is_same_object(folder)
    await file.advise(0, 2**60, flags.Advice.WILL_NEED), await file.sync(), await file.sync_data()
"""
_LOGGING = """
while True:
    for log in stdout, stderr: await log.write_via_stream(file.read_via_stream(0)[0]).read()
    await drain(*stdin.read_via_stream()), environment.get_environment()
"""
_INSECURE = """
while True:
    seed.get_insecure_seed(), seed_2.insecure_seed()
    for it in insecure, insecure_2:
        it.get_insecure_random_bytes(2**20), it.get_insecure_random_u64()
"""
SYSTEM = [
    Held(
        "a file, streamed again and again",
        wasi_3(f"{_FILE}while True: await drain(*file.read_via_stream(0))"),
        count=8,
    ),
    Row("a stream from an exabyte on", wasi_3(f"{_FILE}await drain(*file.read_via_stream(2**60))")),
    Held(
        "a folder, streamed again and again",
        wasi_3("it = await open_file('files')\nwhile True: await drain(*it.read_directory())"),
        count=8,
    ),
    Held("the longest paths, awaited", wasi_3(_FILE + _ASKING), count=8),
    Row("a longer path, awaited", wasi_3("await open_file('a' * 2**20)"), "NameTooLong"),
    Held("awaited writes to the file system", wasi_3(_FILE + _CHANGING), count=8),
    Row(
        "5,000 streams of a file",
        wasi_3(f"{_FILE}[file.read_via_stream(0) for _ in range(5000)]"),
        HANDLE_LIMIT,
    ),
    Held("a file, streamed into the log", wasi_3(_FILE + _LOGGING), count=4),
    Held(
        "2,000 streams into the log, beside a timer",
        wasi_3(
            "all = [byte_stream() for _ in range(2000)]\n"
            "for _, reader in all: stdout.write_via_stream(reader)\n"
            "while True: await clock.wait_until(clock.now() + 1000)"
        ),
    ),
    Held(
        "the system's clock",
        wasi_3("while True: system_clock.now(), system_clock.get_resolution()"),
        count=8,
    ),
    Held("insecure random bytes", wasi_3(_INSECURE), count=8),
    Row(
        "a terabyte of insecure random bytes",
        wasi_3("insecure_2.get_insecure_random_bytes(2**40)"),
        "at most 1 MiB",
    ),
    Row(
        "up to a terabyte of insecure random bytes",
        wasi_3("assert len(insecure.get_insecure_random_bytes(2**40)) == 2**20"),
    ),
]

_ENDLESS = "streamed(iter(lambda: bytes(2**20), None))"
_SILENT = "await asyncio.gather(*(send('/silent') for _ in range({})))"
# Tasks that still wait would keep their guest, and their sockets, after the response.
_ONE_TOO_MANY = f"""
import os
for _ in range(32): spawn(send('/silent'))
try: {_SILENT.format(1)}
except Exception as error: print(error, flush=True), os._exit(1)
"""
_CHAIN = f"""
body = {_ENDLESS}, None
for _ in range({{}}): body = consume(response(*body))
await drain(*body)
"""
_ENDING = """
while True:
    _, receipt = http.Response.new(http.Fields(), None, ending({}))
    await receipt.read()
"""
_MOST = "http.Fields.from_list([('a', b'')] * 1900)"
HTTP = [
    Held(
        "small requests, awaited",
        wasi_3("while True: await drain(*consume(await send('/small')))"),
        count=8,
    ),
    Held("32 awaited requests to a silent server", wasi_3(_SILENT.format(32)), count=4),
    Row("33 awaited requests to it", wasi_3(_ONE_TOO_MANY), "ConnectionLimitReached"),
    Held("an endless download, awaited", wasi_3("await drain(*consume(await send('/endless')))")),
    Held(
        "an endless download, passed on to nobody",
        wasi_3("result = await send('/endless')"),
        count=4,
        reads=False,
    ),
    Row(
        "5,000 copies of options",
        wasi_3("it = http.RequestOptions()\n[it.clone() for _ in range(5000)]"),
        HANDLE_LIMIT,
    ),
    Held("an endless upload", wasi_3(f"await send('/silent', {_ENDLESS})")),
    Row("an awaited head of over 64 KiB", wasi_3("await send('/headers')"), "HeaderSectionSize"),
    Row(
        "endless trailers from a server",
        wasi_3("await drain(*consume(await send('/trailers')))"),
        "HttpProtocolError",
    ),
    Held("a body that passes through 200 others", wasi_3(_CHAIN.format(200))),
    Row(
        "bodies that nobody reads",
        wasi_3(
            f"{_FILE}all = [response(file.read_via_stream(0)[0]) for _ in range(999)]\n"
            "await clock.wait_for(10**12)"
        ),
        MEMORY_LIMIT,
        seconds=5,
    ),
    Long(
        "an endless streamed response",
        wasi_3(f"result = response({_ENDLESS})"),
        "response_body_mib",
        seconds=10,
    ),
    Held("the most trailers", wasi_3(_ENDING.format(f"Ok({_MOST})"))),
    Held(
        "errors of 16 MiB in place of trailers",
        wasi_3(_ENDING.format("Err(cases.ErrorCode_InternalError('a' * 2**24))")),
    ),
    Held(
        "the most headers, taken out",
        wasi_3(f"most = {_MOST}\nwhile True: most.clone().get_and_delete('a'), most.copy_all()"),
    ),
]

ASYNC_ROWS = {"async state": STATE, "async system": SYSTEM, "async http": HTTP}
