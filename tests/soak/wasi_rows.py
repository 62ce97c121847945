"""The worst that we know a guest can ask of WASI, in each of its versions."""

from tests.soak.hosts import Request, request
from tests.soak.rows import HANDLE_LIMIT, MEMORY_LIMIT, Held, Long, LongHeld, Row, hoard, sdk, wasi

_TIMERS = "timers = [clock.subscribe_duration(10**12) for _ in range(4000)]\n"
_FILE = """[(root, _)] = preopens.get_directories()
none = filesystem.PathFlags(0), filesystem.OpenFlags(0), filesystem.DescriptorFlags.READ
file = root.open_at(none[0], 'files/data', *none[1:])
"""
_CHANGING = """
while True:
    for change in os.mkdir, os.rmdir, os.unlink, os.readlink, os.utime:
        call.failure(change, '/files/data')
    for change in os.rename, os.link, os.symlink:
        call.failure(change, '/files/data', '/files/more')
"""
SYSTEM = [
    Held("48 guests in `while True: pass`", sdk("while True: pass"), count=48),
    LongHeld("190 guests that compute", request("/wat/spin"), count=190),
    Long("250 guests", request("/wat/spin"), "max_concurrent_requests", 250, 50),
    hoard("instances that hoard memory", request("/wat/hold", bytes(56)), 56),
    Row(
        "an instance that outgrows its memory",
        wasi("[b'a' * 2**20 for _ in range(999)]"),
        "MemoryError",
    ),
    Row("a variable's name of 16 MiB", sdk("variables.get('a_' * 2**23)"), "there is no variable"),
    Held("variables", sdk("while True: variables.get('upstream'); wasi_config.get_all()"), count=8),
    Held("clocks", wasi("while True: clock.now(); time.time(); time.sleep(1e-6)"), count=8),
    Held(
        "4,000 timers, polled",
        wasi(f"{_TIMERS}timers[0] = clock.subscribe_duration(0)\nwhile True: poll.poll(timers)"),
    ),
    LongHeld(
        "a timer 500,000 times in a list",
        wasi("timers = [clock.subscribe_duration(0)] * 500_000\nwhile True: poll.poll(timers)"),
    ),
    Row("5,000 timers", wasi("[clock.subscribe_duration(1) for _ in range(5000)]"), HANDLE_LIMIT),
    Held("random bytes", wasi("while True: random.get_random_bytes(2**20)"), count=8),
    Row("a terabyte of random bytes", wasi("random.get_random_bytes(2**40)"), "at most 1 MiB"),
    Held("empty lines in the log", wasi("while True: os.write(1, b'\\n' * 4096)"), count=8),
    Held(
        "a file, read again and again",
        wasi("while True: open('/files/data', 'rb').read()"),
        count=8,
    ),
    Held(
        "the longest paths", wasi("while True: os.stat('/' + './' * 2040 + 'files/data')"), count=8
    ),
    Held("a folder, listed again and again", wasi("while True: os.listdir('/files')"), count=8),
    Held("writes to the file system", wasi(_CHANGING), count=8),
    Row("a read of an exabyte", wasi(f"{_FILE}file.read(2**60, 0)")),
    Held("a file, skipped", wasi(f"{_FILE}while True: file.read_via_stream(0).skip(2**60)")),
    Held("the empty input", wasi("while True: os.read(0, 2**20), os.isatty(0)"), count=8),
    Row("a socket", wasi("import socket; socket.socket()"), "which this host does not serve"),
    Row("a longer path", wasi("os.stat('/' + 'a' * 2**20)"), "too long"),
    Row(
        "5,000 open files",
        wasi("[os.open('/files/data', os.O_RDONLY) for _ in range(5000)]"),
        HANDLE_LIMIT,
    ),
]

_READING = "for _ in call.chunks(call.request): pass"
_WRITING = "body, out = call.begin()\n"
_CHUNKED = {"transfer-encoding": "chunked"}
_TRAILERS = """
trailers = http.IncomingBody.finish(call.request.consume())
trailers.subscribe().block(), trailers.get()
"""
_FINISHING = """
most = http.Fields.from_list([('a', b'')] * 1900)
while True: http.OutgoingBody.finish(http.OutgoingResponse(http.Fields()).body(), most.clone())
"""
INCOMING = [
    Long("a body of 128 MiB", lambda: wasi(_READING, bytes(128 << 20))),
    Row(
        "a body of 129 MiB",
        wasi(_READING, headers={"content-length": 129 << 20}),
        "request_body_mib",
    ),
    Long(
        "a body of 129 MiB, in chunks",
        lambda: wasi(_READING, (b"100000\r\n%b\r\n" % bytes(1 << 20)) * 129, _CHUNKED),
        "request_body_mib",
    ),
    Held("a body in chunks of one byte", lambda: wasi(_READING, b"1\r\na\r\n" * 10**6, _CHUNKED)),
    Row(
        "a head of 6,000 headers",
        wasi("call.request.headers().entries()", headers={f"h{n}": "" for n in range(6000)}),
    ),
    Row("a head of over 64 KiB", request("/wat/ping", headers={"a": "a" * 70_000}), "headers_kib"),
    Row("a head of 1 MB", request("/wat/ping", headers={"a": "a" * 10**6}), "headers_kib"),
    Row("10,000 trailers", wasi(_TRAILERS, b"0\r\n%b\r\n" % (b"a: b\r\n" * 10_000), _CHUNKED)),
    Row(
        "trailers of 1 MB",
        wasi(_TRAILERS, b"0\r\na: %b\r\n\r\n" % (b"a" * 10**6), _CHUNKED),
        "headers_kib",
    ),
    Held("bodies that end in the most trailers", wasi(_FINISHING)),
    LongHeld(
        "500 heads that never end", Request(f"GET / HTTP/1.1\r\na: {'a' * 60_000}"), count=500
    ),
    Held("a large body, and then endless work", lambda: request("/wat/spin", bytes(1 << 20))),
    Held("endless work, with a request behind it", Request(request("/wat/spin").head * 2)),
    Held("128 pipelined requests", Request(request("/wat/ping").head * 128), count=8),
    Held(
        "responses that nobody reads",
        wasi(f"{_WRITING}while True: call.write(out, bytes(2**20))"),
        count=16,
        reads=False,
    ),
    Held(
        "a response in writes of one byte",
        wasi(f"{_WRITING}while True: out.blocking_write_and_flush(b'a')"),
        count=8,
    ),
    Held(
        "a file, spliced into a response",
        wasi(f"{_FILE}{_WRITING}while True: out.blocking_splice(file.read_via_stream(0), 2**60)"),
    ),
    Long(
        "a response of a terabyte",
        wasi(f"{_WRITING}out.blocking_write_zeroes_and_flush(2**40)"),
        "response_body_mib",
        seconds=10,
    ),
    Held(
        "the most headers, copied",
        wasi(
            "most = http.Fields.from_list([('a', b'')] * 1900)\n"
            "while True: most.clone().append('a', b''); most.entries()"
        ),
    ),
    Row("more headers", wasi("http.Fields.from_list([('a', b'')] * 10**5)"), "headers_kib"),
    Row(
        "a header's name of 16 MiB, among the most",
        wasi("http.Fields.from_list([('a', b'')] * 1900).delete('b' * 2**24)"),
    ),
    Row(
        "1,000 long headers",
        wasi("http.Fields.from_list([('a' * 30_000, b'')] * 1000)"),
        "headers_kib",
    ),
]

_SILENT = "all = [outgoing_handler.handle(call.outgoing(upstream, '/silent'), None) for _ in range"
_DOWNLOAD = """
future = outgoing_handler.handle(call.outgoing(upstream, '{}'), None)
for _ in call.chunks(call.wait(future)): pass
"""
_WHOLE = """
url = variables.get('upstream') + '/endless'
spin_http.send_request(spin_http_types.Request(spin_http_types.Method.GET, url, [], [], None))
"""
OUTBOUND = [
    Held("small requests", wasi("while True: call.fetch(upstream, '/small')"), count=8),
    Held("32 requests to a silent server", wasi(f"{_SILENT}(32)]; time.sleep(999)"), count=4),
    Long(
        "requests that hoard their paths",
        wasi("[call.outgoing(upstream, '/' + 'a' * 60_000) for _ in range(4000)]"),
        MEMORY_LIMIT,
        seconds=10,
    ),
    Row(
        "5,000 sets of options",
        wasi("[http.RequestOptions() for _ in range(5000)]"),
        HANDLE_LIMIT,
    ),
    Row("33 requests to it", wasi(f"{_SILENT}(33)]"), "ConnectionLimitReached"),
    Held("an endless download", wasi(_DOWNLOAD.format("/endless"))),
    Held("a download in crumbs", wasi(_DOWNLOAD.format("/crumbs")), count=4),
    Row(
        "an endless download, taken whole",
        sdk(_WHOLE),
        MEMORY_LIMIT,
    ),
    Row(
        "a response's head of over 64 KiB",
        wasi("call.fetch(upstream, '/headers')"),
        "HeaderSectionSize",
    ),
    Row(
        "a guest that calls itself",
        sdk("result = http.fetch('/sdk/', headers={'x-script': request.headers['x-script']})"),
        "over 16 deep",
    ),
]

_OLDER = """
store, numbered = key_value_1.open('default'), sqlite_1.open('default')
db, blob = sqlite_2.Connection.open('default'), 'SELECT zeroblob(8000000)'
while True:
    key_value_1.set(store, 'a', bytes(2**21)), key_value_1.get(store, 'a')
    key_value_1.exists(store, 'a'), key_value_1.delete(store, 'a'), key_value_1.get_keys(store)
    sqlite_1.execute(numbered, blob, []), db.execute(blob, []), config.get_config('upstream')
"""
FORMATS = [
    Held("large values, in Spin's older interfaces", sdk(_OLDER)),
    Row("endless subtasks", request("/wasi-3/hoard"), HANDLE_LIMIT),
    Row("streams, futures and sets of them", request("/wasi-3/builtins"), count=8),
    Long("a stream of 16 MiB, both ways", lambda: request("/wasi-3/echo", bytes(16 << 20))),
    Held("streams that nobody reads", request("/wasi-3/download", b"%d" % 2**26), reads=False),
    Row(
        "a release candidate's write of 64 MiB", request("/october-module/download", b"%d" % 2**26)
    ),
    Row("preview 1's open files", request("/wagi/hoard", b"/files/data"), "files open"),
    Row("preview 1's folders", request("/wagi/list", b"/files"), count=8),
    Row("preview 1's log", lambda: request("/wagi/log", b"\n" * 2**20), count=4),
    Held("48 guests in preview 1's sleep", request("/wagi/sleep", b"999000"), count=48),
]

WASI_ROWS = {"system": SYSTEM, "incoming": INCOMING, "outbound": OUTBOUND, "formats": FORMATS}
