"""A Starlette app as people write one. `/run` awaits a test's function."""

import inspect
from contextlib import asynccontextmanager

import httpx
from starlette.applications import Starlette
from starlette.background import BackgroundTask
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.responses import JSONResponse, PlainTextResponse, StreamingResponse
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from wasmllm_sdk import http, key_value, llm


@asynccontextmanager
async def lifespan(app):
    async with httpx.AsyncClient(timeout=60) as client:
        yield {"client": client}


async def stamp(request, call_next):
    response = await call_next(request)
    response.headers["x-stamp"] = "middleware"
    return response


async def chat(request):
    api = (await request.json())["api"]
    weather = (await request.state.client.post(api, json={"city": "Oslo"})).json()
    return StreamingResponse(llm.stream_chat("chat", f"Describe {weather['sky']}"))


def hello(request):
    return JSONResponse({"name": request.path_params["name"], "url": str(request.url)})


async def divide(request):
    return 1 / 0


async def later(request):
    def call():
        key_value.open().set("starlette", httpx.post(request.query_params["api"], timeout=60).text)

    return StreamingResponse(iter(["accepted"]), background=BackgroundTask(call))


async def run(request):
    scope = {}
    exec(await request.body(), scope)
    result = scope["result"]
    return PlainTextResponse(repr(await result if inspect.iscoroutine(result) else result))


routes = [
    Route("/chat", chat, methods=["POST"]),
    Route("/hello/{name}", hello, middleware=[Middleware(BaseHTTPMiddleware, dispatch=stamp)]),
    Route("/divide", divide),
    Route("/later", later),
    Route("/run", run, methods=["POST"]),
    Mount("/static", StaticFiles(directory="static")),
]
http.serve(Starlette(routes=routes, lifespan=lifespan))
