"""Does as little as an app can, so that what is measured is the host."""

from wasmllm_sdk import http

PIECE = bytes(1 << 16)


@http.handler
def handle(request: http.Request) -> http.Response:
    if request.path.endswith("/upload"):
        return http.Response(str(sum(map(len, request.chunks()))))
    if request.path.endswith("/download"):
        return http.Response(PIECE for _ in range(int(request.text()) // len(PIECE)))
    return http.Response("hello")
