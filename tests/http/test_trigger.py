"""`wasmllm up` with real guests, well-behaved and not."""

import hashlib
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import httpx
import psutil
import pytest

from tests.support.http_scripts import evaluate, script, write_app, write_limits
from tests.support.server import eventually, serve

LIMITS = {
    "instance_memory_mib": 128,
    "host_memory_mib": 8,
    "max_handles": 300,
    "request_body_mib": 2,
    "response_body_mib": 64,
    "headers_kib": 16,
    "max_concurrent_requests": 8,
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("apps")
    apps = write_app(root, routes=["/app/:id/..."]), "-f", write_app(root / "b", "other", ["/b"])
    with serve(*apps, *write_limits(root, **LIMITS), "--log-level=debug") as server:
        yield server


def request(server, function, *arguments, method="GET", **options):
    return server.client.request(method, "/app/1", headers=script(function, *arguments), **options)


def stream(server, function, *arguments):
    return server.client.stream("GET", "/app/1", headers=script(function, *arguments))


@contextmanager
def connect(server, head):
    """For what a well-made client would not send."""
    url = httpx.URL(server.url)
    with socket.create_connection((url.host, url.port), timeout=60) as connection:
        connection.sendall(head.replace("\n", "\r\n").encode())
        yield connection


def head_for(function, line="GET /app/1", more=""):
    return f"{line} HTTP/1.1\nhost: test\nx-script: {script(function)['x-script']}\n{more}\n"


def read_until(connection, ending):
    data = b""
    while ending not in data:
        data += (chunk := connection.recv(1 << 16))
        assert chunk, data
    return data


def echo(call):
    body, output = call.begin()
    for chunk in call.chunks(call.request):
        call.write(output, chunk)
    call.finish(body, output)


def linger(call):
    import time

    _body, output = call.begin()
    call.write(output, b"begun")
    time.sleep(600)


def test_start_up_prints_the_routes_and_the_host_answers_for_itself(server):
    assert f"app/main: {server.url}/app/:id/..." in server.log()
    assert f"other/main: {server.url}/b" in server.log()
    health = server.client.get("/.well-known/spin/health")
    assert (health.status_code, health.text) == (200, "OK")
    assert server.client.get("/elsewhere").status_code == 404


def test_a_guest_sees_the_request_and_spins_headers_which_no_client_can_forge(server):
    def describe(call):
        request = call.request
        headers = [(name, value.decode()) for name, value in request.headers().entries()]
        return request.method().value, request.authority(), request.path_with_query(), headers

    sent = [("spin-client-addr", "forged"), ("spin-path-match-x", "forged"), ("x", "1"), ("x", "2")]
    target = "/app/a%20b/c?d=%2F"
    *line, headers = evaluate(server, describe, method="PROPFIND", path=target, headers=sent)
    assert line == ["PROPFIND", server.url.removeprefix("http://"), target]
    assert [value for name, value in headers if name == "x" or value == "forged"] == ["1", "2"]
    spin = dict(headers)
    assert (spin["spin-full-url"], spin["spin-path-info"]) == (server.url + target, "/c")
    assert spin["spin-path-match-id"] == "a%20b"
    assert re.fullmatch(r"127\.0\.0\.1:\d+", spin["spin-client-addr"])


@pytest.mark.parametrize(
    ("method", "status", "headers", "body"),
    [
        ("GET", 201, [("Date", b"Thu, 01 Jan 1970 00:00:00 GMT")], b"body"),
        ("GET", 404, [("Content-Length", b"4"), ("content-length", b" 4")], b"body"),
        ("GET", 200, [("content-length", b"many")], b"body"),
        ("HEAD", 200, [("content-length", b"4")], b""),
        ("GET", 204, [], b""),
        ("GET", 304, [("content-length", b"4")], b""),
    ],
)
def test_responses_are_framed_so_that_the_connection_stays_usable(
    server, method, status, headers, body
):
    def answer(call, status, headers):
        call.respond(b"body", status, [*headers, ("set-cookie", b"a=1"), ("set-cookie", b"b=2")])

    before = len(server.log())
    response = request(server, answer, status, headers, method=method)
    assert (response.status_code, response.content) == (status, body)
    assert response.headers.get_list("set-cookie") == ["a=1", "b=2"]
    assert len(response.headers.get_list("date")) == 1
    after = server.client.get("/b")
    assert after.extensions["network_stream"] is response.extensions["network_stream"]
    assert "error" not in server.log()[before:]


def test_both_bodies_stream_at_once(server):
    head = head_for(echo, "POST /app/1", "transfer-encoding: chunked\n")
    with connect(server, head) as connection:
        for word in (b"first", b"later"):
            connection.sendall(b"5\r\n%s\r\n" % word)
            read_until(connection, word)
        connection.sendall(b"0\r\n\r\n")
        read_until(connection, b"0\r\n\r\n")


def test_a_body_at_the_limit_arrives_whole_and_a_larger_one_is_refused(server):
    def digest(call):
        import hashlib

        return hashlib.sha256(b"".join(call.chunks(call.request))).hexdigest()

    body = bytes(range(256)) * (LIMITS["request_body_mib"] << 12)
    whole = request(server, digest, method="POST", content=body)
    assert whole.text == repr(hashlib.sha256(body).hexdigest())
    for content in (body + b"!", iter([body, b"!"])):
        refused = request(server, digest, method="POST", content=content)
        assert (refused.status_code, "limits.request_body_mib" in refused.text) == (413, True)


def test_a_client_that_does_not_read_holds_up_its_guest_and_no_memory(server):
    def flood(call):
        _body, output = call.begin()
        while True:
            timer, writable = call.clock.subscribe_duration(10**9), output.subscribe()
            if 1 not in call.poll.poll([timer, writable]):
                print("held up", flush=True)
                writable.block()
            output.write_zeroes(output.check_write())

    with connect(server, head_for(flood)):
        # Without back-pressure the guest would run into one of the limits on memory and size.
        server.logged(r"\[app/main\] held up")
        assert server.client.get("/app/1").text == "'hello'"


@pytest.mark.parametrize(
    ("headers", "body"),
    [
        ("connection: Upgrade\nupgrade: h2c\ncontent-length: 2\n", "hi"),
        ("expect: 100-continue\ncontent-length: 2\n", "hi"),
        ("transfer-encoding: chunked\n", "2\nhi\n0\nx-user: from a trailer\n\n"),
    ],
    ids=["offer of HTTP/2", "expectation", "trailer"],
)
def test_a_body_arrives_whole_and_alone_however_it_is_sent(server, headers, body):
    def look(call):
        return b"".join(call.chunks(call.request)), call.request.headers().has("x-user")

    with connect(server, head_for(look, "POST /app/1", headers) + body) as connection:
        assert b"(b'hi', False)" in read_until(connection, b"\r\n0\r\n\r\n")


def test_pipelined_requests_are_answered_in_order(server):
    def name(call):
        return call.request.path_with_query()

    with connect(server, "".join(head_for(name, f"GET /app/{n}") for n in range(3))) as connection:
        answers = read_until(connection, b"'/app/2'")
    assert re.findall(rb"'/app/(\d)'", answers) == [b"0", b"1", b"2"]


@pytest.mark.parametrize(
    ("head", "status"),
    [
        (f"GET /b HTTP/1.1\nhost: a\nx: {'a' * 17000}\n\n", 431),
        (f"GET /b HTTP/1.1\nhost: a\nx: {'a' * 17000}", 431),
        (f"GET /{'a' * 17000}", 431),
        ("GET /b HTTP/1.1\nhost: a/b\n\n", 400),
        ("GET /b HTTP/1.1\nhost: a\nhost: b\n\n", 400),
        ("not http\n\n", 400),
        ("CONNECT a:80 HTTP/1.1\n\n", 400),
        ("GET /b HTTP/1.1\nhost: a\nconnection: close\n\nsurplus", 200),
        ("GET /b HTTP/1.0\n\n", 200),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_odd_heads_get_a_prompt_answer(server, head, status):
    with connect(server, head) as connection:
        assert read_until(connection, b"\r\n").split()[1] == b"%d" % status


def hoard_memory(call):
    return len([bytearray(1 << 20) for _ in range(200)])


def hoard_handles(call):
    return len([call.http.Fields() for _ in range(400)])


def hoard_host_memory(call):
    fields = call.http.Fields.from_list([("x", b"x" * 15000)])
    return len([fields.clone() for _ in range(200)])


def hoard_headers(call):
    call.http.Fields.from_list([("x", b"")] * 1000)


def hide_a_header_behind_the_limit(call):
    call.http.Fields.from_list([("x", b"a" * ((16 << 10) - 33)), ("y", b"\n")])


def hoard_randomness(call):
    call.random.get_random_bytes(1 << 40)


def overrun_a_stream(call):
    body = call.outgoing("a.example").body()
    output = body.write()
    output.write(bytes(output.check_write() + 1))


def pass_too_much(call):
    call.http.Fields().append("x", b"x" * (4 << 20))


def poll_nothing(call):
    call.poll.poll([])


def never_answer(call):
    call.drop(call.take_outparam())


def answer_an_error(call):
    error = call.Err(call.http.ErrorCode_InternalError("my reason"))
    call.http.ResponseOutparam.set(call.take_outparam(), error)


def answer_provisionally(call):
    call.respond(b"", 101)


def leave(call):
    import os

    os._exit(3)


@pytest.mark.parametrize(
    ("guest", "logged"),
    [
        (hoard_memory, r"\[app/main\] .*MemoryError"),
        (hoard_handles, "failed on GET /app/:id/...: .*limits.max_handles"),
        (hoard_host_memory, "limits.host_memory_mib"),
        (hoard_headers, "limits.headers_kib"),
        (hide_a_header_behind_the_limit, "16 KiB of headers"),
        (hoard_randomness, "random bytes"),
        (overrun_a_stream, "check-write allowed"),
        (pass_too_much, "4096 KiB of headers"),
        (poll_nothing, "empty list"),
        (never_answer, "without setting a response"),
        (answer_an_error, "internal-error: my reason"),
        (answer_provisionally, "101 cannot be a final status"),
        (leave, "exited with status"),
    ],
)
def test_a_guest_that_misbehaves_gets_a_500_and_the_log_says_why(server, guest, logged):
    assert request(server, guest).status_code == 500
    server.logged(logged)
    assert server.client.get("/app/1").status_code == 200


def test_headers_are_checked_to_the_last_byte_that_fits(server):
    def fill(call):
        first = "x", b"a" * ((16 << 10) - 2 * 33 - 1)
        return [call.failure(call.http.Fields.from_list, [first, ("y", x)]) for x in (b"a", b"\n")]

    assert evaluate(server, fill, path="/app/1") == [None, "InvalidSyntax"]


def test_what_a_guest_drops_no_longer_counts_against_it(server):
    def churn(call):
        fields = call.http.Fields.from_list([("x", b"x" * 15000)])
        for _ in range(1000):
            call.drop(fields.clone())

    assert request(server, churn).status_code == 200


@pytest.mark.parametrize("fault", ["trap", "unfinished", "short", "long", "endless"])
def test_a_response_that_goes_wrong_half_way_is_cut(server, fault):
    def stumble(call, fault):
        sized = fault in ("short", "long")
        body, output = call.begin(200, [("content-length", b"10")] * sized)
        call.write(output, b"begun")
        next(call.chunks(call.request))
        if fault == "trap":
            raise ValueError
        if fault == "short":
            call.failure(call.finish, body, output)
        if fault in ("long", "endless"):
            call.failure(output.blocking_write_zeroes_and_flush, 2**63)

    head = f"x-script: {script(stumble, fault)['x-script']}\ncontent-length: 1\n\n"
    with connect(server, f"POST /app/1 HTTP/1.1\nhost: test\n{head}") as connection:
        read_until(connection, b"begun")
        connection.sendall(b"!")
        rest = connection.makefile("rb").read()
    assert not rest.endswith(b"0\r\n\r\n")
    assert len(rest) < (65 << 20 if fault == "endless" else 3)
    assert "Traceback" not in re.sub(r"\[app/main\].*", "", server.log())


def test_a_guest_may_work_on_after_its_client_has_the_whole_answer(server):
    def afterwards(call):
        import time

        _body, output = call.begin(200, [("content-length", b"4")])
        call.write(output, b"done")
        time.sleep(0.3)
        print("worked on", flush=True)
        call.finish(_body, output)

    with connect(server, head_for(afterwards)) as connection:
        read_until(connection, b"done")
    server.logged("worked on")


@pytest.mark.parametrize("computes", [False, True])
def test_the_head_does_not_wait_for_a_body_that_is_long_in_coming(server, computes):
    def dawdle(call, computes):
        import time

        _kept = call.begin(201, [])
        while computes:
            pass
        time.sleep(1000)

    head = f"GET /app/1 HTTP/1.1\nhost: test\nx-script: {script(dawdle, computes)['x-script']}\n\n"
    with connect(server, head) as connection:
        read_until(connection, b"201 Created")


def test_a_guest_may_answer_first_and_read_the_body_afterwards(server):
    def accept(call):
        call.respond(b"accepted", 202)
        print("then read", b"".join(call.chunks(call.request)), flush=True)

    with connect(server, head_for(accept, "POST /app/1", "content-length: 4\n")) as connection:
        read_until(connection, b"accepted")
        connection.sendall(b"late")
        server.logged("then read b'late'")


def test_one_apps_flood_is_refused_and_leaves_room_for_the_other(server):
    def all_served(count):
        """Guests of earlier tests, or of the clients that have just left, may take a moment."""
        with ExitStack() as stack:
            held = [stack.enter_context(stream(server, linger)) for _ in range(count)]
            if any(response.status_code != 200 for response in held):
                return False
            refused = server.client.get("/app/1")
            assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
            assert server.client.get("/b").status_code == 200
            return True

    # Of 8 places, 2 are kept for each app. The second round needs the first one's guests stopped.
    for _ in range(2):
        eventually(lambda: all_served(6))


def test_requests_side_by_side_get_their_own_answers_and_leave_nothing_behind(server):
    def one(number):
        body = str(number).encode() * 1000
        response = request(server, echo, method="POST", content=body)
        assert (response.status_code, response.content) == (200, body)

    process = psutil.Process(server.process.pid)
    files = process.num_fds()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(one, range(100)))
    assert process.num_fds() <= files + 4


def test_guests_that_take_too_long_are_stopped_while_others_are_served(tmp_path):
    def spin(call):
        while True:
            pass

    def sleep(call):
        import time

        time.sleep(600)

    flags = write_limits(tmp_path, request_timeout_seconds=2)
    with (
        serve(write_app(tmp_path, routes=["/app/..."]), *flags) as server,
        ThreadPoolExecutor() as pool,
    ):
        late = [pool.submit(request, server, guest) for guest in (spin, sleep)]
        cut = pool.submit(request, server, linger)
        with connect(server, head_for(echo, "POST /app/1", "content-length: 9\n")) as stalled:
            assert server.client.get("/app/1").status_code == 200
            assert not stalled.makefile("rb").read().endswith(b"0\r\n\r\n")
        assert [response.result().status_code for response in late] == [504, 504]
        assert isinstance(cut.exception(), httpx.RemoteProtocolError)
        eventually(lambda: server.log().count("limits.request_timeout_seconds") == 4)
