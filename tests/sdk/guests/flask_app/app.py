"""A Flask app as people write one. `/run` runs a test's function, so one build serves them all."""

from pathlib import Path

import flask
import requests

from wasmllm_sdk import http, key_value, llm

app = flask.Flask(__name__)
app.secret_key = "for tests"
READ_AT_BUILD = Path("private.txt").read_text()


@app.post("/chat")
def chat():
    weather = requests.post(flask.request.json["api"], json={"city": "Oslo"}, timeout=60).json()
    return llm.stream_chat("chat", f"Describe {weather['sky']}")


@app.get("/hello/<name>")
def hello(name):
    flask.session["visits"] = flask.session.get("visits", 0) + 1
    page = flask.make_response(flask.render_template("hello.html", name=name))
    page.set_cookie("visits", str(flask.session["visits"]))
    return page


@app.post("/upload")
def upload():
    return {name: len(file.read()) for name, file in flask.request.files.items()}


@app.get("/divide")
def divide():
    import tools

    return tools.divide(1, 0)


@app.get("/later")
def later():
    api = flask.request.args["api"]
    response = flask.Response(iter(["accepted"]))
    response.call_on_close(lambda: key_value.open().set("flask", requests.post(api).text))
    return response


@app.post("/run")
def run():
    scope = {"READ_AT_BUILD": READ_AT_BUILD}
    exec(flask.request.get_data(), scope)
    return repr(scope["result"])


http.serve(app)
