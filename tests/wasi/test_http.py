"""wasi:http as a guest sees it. Outbound requests go only to a server that the tests start."""

import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.http_scripts import evaluate, write_app, write_limits
from tests.support.server import eventually, serve


class Peer(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.server.paths.append(self.path)
        match self.path:
            case "/redirect":
                self.answer(302, b"", {"location": self.server.elsewhere, "set-cookie": "a=b"})
            case "/cut" | "/stall":
                self.answer(200, b"part", {"content-length": "100"})
                self.close_connection = True
                if self.path == "/stall":
                    self.wait_for_hang_up()
            case "/silent":
                self.wait_for_hang_up()
            case "/large":
                self.answer(200, bytes(range(256)) * 8192)
            case _:
                headers = {name.lower(): value for name, value in self.headers.items()}
                self.answer(200, json.dumps([self.command, headers, self.read_body()]).encode())

    do_POST = do_GET

    def read_body(self):
        if "content-length" in self.headers:
            return len(self.rfile.read(int(self.headers["content-length"])))
        total = 0
        while "transfer-encoding" in self.headers:
            size = int(self.rfile.readline(), 16)
            total += len(self.rfile.read(size + 2)) - 2
            if not size:
                break
        return total

    def answer(self, status, body, headers=()):
        self.send_response(status)
        for name, value in {"content-length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def wait_for_hang_up(self):
        self.rfile.read()
        self.server.paths.append(f"{self.path} ended")
        self.close_connection = True

    def log_message(self, *_):
        pass


def start_peer():
    with ThreadingHTTPServer(("127.0.0.1", 0), Peer) as peer:
        peer.paths, peer.authority = [], f"127.0.0.1:{peer.server_port}"
        threading.Thread(target=peer.serve_forever, args=[0.05], daemon=True).start()
        yield peer
        peer.shutdown()


allowed = pytest.fixture(scope="module", name="allowed")(start_peer)
other = pytest.fixture(scope="module", name="other")(start_peer)


@pytest.fixture(scope="module")
def closed_port():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{bound.getsockname()[1]}"


@pytest.fixture(scope="module")
def server(tmp_path_factory, allowed, closed_port):
    root = tmp_path_factory.mktemp("outbound")
    hosts = [f"http://{allowed.authority}", f"https://{allowed.authority}", f"http://{closed_port}"]
    grant = f"allowed_outbound_hosts = {json.dumps([*hosts, 'http://self'])}"
    granted = write_app(root / "granted", "granted", component=grant)
    bare = write_app(root / "bare", "bare", ["/bare/..."])
    with serve(granted, "-f", bare, *write_limits(root, max_outbound_requests=3)) as server:
        yield server


def fetch(call, authority, path="/"):
    try:
        return call.fetch(authority, path)
    except call.Err as error:
        return type(error.value).__name__.removeprefix("ErrorCode_")


def test_fields_keep_case_and_order_and_refuse_what_the_spec_refuses(server):
    def script(call):
        fields = call.http.Fields.from_list([("X-One", b"1"), ("x-two", b"2"), ("x-ONE", b"")])
        copy = fields.clone()
        copy.set("X-Two", [b"3", b"4"])
        copy.delete("X-ONE")
        received = call.request.headers()
        return {
            "entries": fields.entries(),
            "get": fields.get("x-one"),
            "has": [fields.has("X-TWO"), fields.has("absent"), fields.has("not valid")],
            "copy": copy.entries(),
            "errors": [
                call.failure(fields.append, "not valid", b""),
                call.failure(fields.append, "x", b"a\r\nset-cookie: forged"),
                call.failure(call.http.Fields.from_list, [("Transfer-Encoding", b"chunked")]),
                call.failure(received.append, "x", b""),
                call.failure(received.clone().append, "x", b""),
                call.failure(call.http.Fields.from_list, received.entries()),
            ],
        }

    assert evaluate(server, script) == {
        "entries": [("X-One", b"1"), ("x-two", b"2"), ("x-ONE", b"")],
        "get": [b"1", b""],
        "has": [True, False, False],
        "copy": [("X-Two", b"3"), ("X-Two", b"4")],
        "errors": ["InvalidSyntax", "InvalidSyntax", "Forbidden", "Immutable", None, None],
    }


def test_what_can_be_taken_once_is_refused_the_second_time(server):
    def script(call):
        body = call.request.consume()
        stream = body.stream()
        refused = [call.failure(call.request.consume), call.failure(body.stream)]
        call.drop(stream)
        trailers = call.http.IncomingBody.finish(body)
        trailers.subscribe().block()
        first, second = trailers.get(), trailers.get()
        return refused, first.value.value, isinstance(second, call.Err)

    result = evaluate(server, script, method="POST", content=bytes(1 << 20))
    assert result == (["NoneType", "NoneType"], None, True)


def test_a_request_cannot_be_given_parts_that_would_forge_another(server):
    def script(call):
        request = call.outgoing("a.example")
        return [
            call.failure(request.set_authority, "a.example/path?"),
            call.failure(request.set_path_with_query, "/ HTTP/1.1\r\nx: y"),
            call.failure(request.set_method, call.http.Method_Other("GET /")),
            call.failure(request.set_scheme, call.http.Scheme_Other("http://b.example/")),
        ], request.authority()

    assert evaluate(server, script) == (["NoneType"] * 4, "a.example")


def test_a_request_carries_only_the_guests_headers(server, allowed):
    def script(call, authority):
        return call.fetch(authority, "/a?b=%20", headers=[("x-mine", b"1")])

    status, body = evaluate(server, script, allowed.authority)
    assert (status, json.loads(body)) == (
        200,
        ["GET", {"host": allowed.authority, "x-mine": "1"}, 0],
    )
    assert allowed.paths[-1] == "/a?b=%20"


@pytest.mark.parametrize(
    ("size", "headers", "early", "framing"),
    [
        (5, [], True, "content-length"),
        (1 << 20, [], False, "transfer-encoding"),
        (1 << 20, [("content-length", b"1048576")], False, "content-length"),
    ],
)
def test_bodies_stream_out(server, allowed, size, headers, early, framing):
    def script(call, authority, size, headers, early):
        request = call.outgoing(authority, method=call.http.Method_Post(), headers=headers)
        body = request.body()
        future = None if early else call.outgoing_handler.handle(request, None)
        stream = body.write()
        call.write(stream, bytes(size))
        call.finish(body, stream)
        response = call.wait(future or call.outgoing_handler.handle(request, None))
        return b"".join(call.chunks(response))

    _, seen, length = json.loads(evaluate(server, script, allowed.authority, size, headers, early))
    assert (set(seen), length) == ({"host", framing}, size)


def test_a_body_larger_than_the_buffer_streams_in(server, allowed):
    def script(call, authority):
        return call.fetch(authority, "/large")[1] == bytes(range(256)) * 8192

    assert evaluate(server, script, allowed.authority) is True


def test_only_granted_hosts_are_reached_and_no_redirect_is_followed(server, allowed, other):
    allowed.elsewhere = f"http://{other.authority}/"
    assert evaluate(server, fetch, other.authority) == "HttpRequestDenied"
    disguised = f"{allowed.authority}@{other.authority}"
    assert evaluate(server, fetch, disguised) == "HttpRequestUriInvalid"
    assert (
        evaluate(server, fetch, allowed.authority, f"@{other.authority}") == "HttpRequestUriInvalid"
    )
    assert evaluate(server, fetch, allowed.authority, "/redirect") == (302, b"")
    assert b"cookie" not in evaluate(server, fetch, allowed.authority)[1]
    assert evaluate(server, fetch, allowed.authority, "/no", path="/bare") == "HttpRequestDenied"
    assert other.paths == []
    assert "/no" not in allowed.paths
    server.logged(f'granted/main was denied .* "http://{other.authority}" .*allowed_outbound_hosts')


def test_sockets_are_no_way_round(server, other):
    def script(call, port):
        import socket

        socket.create_connection(("127.0.0.1", port))

    with pytest.raises(AssertionError, match=r"wasi:sockets.*does not serve"):
        evaluate(server, script, other.server_port)


@pytest.mark.parametrize("own_name", [None, ":80", "self.alt"])
def test_an_app_reaches_itself_if_granted_and_no_other_app(server, other, own_name):
    def script(call, authority):
        ask = b"result = call.request.headers().get('spin-matched-route')"
        return call.fetch(authority, "/bare/x", headers=[("x-script", ask)])

    forged = [("host", other.authority)]
    assert evaluate(server, script, own_name, headers=forged) == (200, b"[b'/...']")
    assert evaluate(server, fetch, own_name, path="/bare") == "HttpRequestDenied"
    assert other.paths == []


def test_failures_arrive_as_error_codes(server, allowed, closed_port):
    def script(call, authority):
        def patience(setter):
            options = call.http.RequestOptions()
            setter(options, 50_000_000)
            return options

        first_byte = patience(call.http.RequestOptions.set_first_byte_timeout)
        between_bytes = patience(call.http.RequestOptions.set_between_bytes_timeout)
        return [
            call.failure(call.fetch, authority, "/cut"),
            call.failure(call.fetch, authority, "/silent", options=first_byte),
            call.failure(call.fetch, authority, "/stall", options=between_bytes),
            call.failure(call.fetch, authority, scheme=call.http.Scheme_Https()),
        ]

    *codes, tls = evaluate(server, script, allowed.authority)
    assert codes == ["HttpProtocolError", "ConnectionReadTimeout", "ConnectionReadTimeout"]
    assert tls == "TlsProtocolError"
    assert evaluate(server, fetch, closed_port) == "ConnectionRefused"


def test_requests_under_way_are_limited_and_end_with_the_guest(server, allowed):
    def script(call, authority):
        def start():
            return call.outgoing_handler.handle(call.outgoing(authority, "/stall"), None)

        responses = [call.wait(start()) for _ in range(3)]
        refused = call.failure(start)
        call.drop(responses.pop())
        call.kept = [*responses, call.wait(start())]
        return refused

    eventually(lambda: allowed.paths.count("/stall") == allowed.paths.count("/stall ended"))
    allowed.paths.clear()
    assert evaluate(server, script, allowed.authority) == "ConnectionLimitReached"
    eventually(lambda: allowed.paths.count("/stall ended") == 4)
