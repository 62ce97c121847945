"""The TypeScript SDK in a real guest. Each script is the body of an async function there."""

import json
import re

import httpx
import pytest

from tests.support.apps import STATE, write_manifest
from tests.support.hub import MINILM, SMOL, snapshot
from tests.support.mock_server import mock_server, reply, stream
from tests.support.remote import DONE, USAGE, called, delta
from tests.support.server import eventually, serve
from tests.support.tiny_models import tiny_model
from tests.support.typescript import typescript_guest

HANDLES = 64
PAGE = "<p>é</p>"
LARGE = bytes(range(256)) * 600


@pytest.fixture(scope="module")
def remote():
    with mock_server() as mock:
        yield mock


@pytest.fixture(scope="module")
def server(tmp_path_factory, remote):
    folder = tmp_path_factory.mktemp("typescript")
    paths = {"smol": snapshot(SMOL), "minilm": snapshot(MINILM), "tiny": tiny_model("llama")}
    paths["reranker"] = tiny_model("bert-reranker")
    lines = [f"models.{x} = {{ path = {json.dumps(str(paths[x]))}, threads = 1 }}" for x in paths]
    far = f'url = "{remote.url}", api_type = "open_ai", server = "wasmllm", max_retries = 0'
    lines += [f"models.far.remote = {{ {far} }}", f"limits.max_handles = {HANDLES}"]
    (folder / "wasmllm.toml").write_text("\n".join(lines))
    (folder / "site/café").mkdir(parents=True)
    (folder / "site/café/index.html").write_text(PAGE)
    (folder / "site/large.bin").write_bytes(LARGE)
    (folder / "secret.txt").write_text("secret")
    grants = f'{STATE}ai_models = {json.dumps([*paths, "far"])}\nvariables.greeting = "héllo"\n'
    grants += 'files = ["site", "secret.txt"]\nallowed_outbound_hosts = ["http://self"]'
    manifest = folder / "spin.toml"
    write_manifest(manifest, grants, route="/script/:file_name", source=typescript_guest())
    with serve(manifest) as opened:
        yield opened


def post(server, script, name="x"):
    return server.client.post(f"/script/{name}", content=script)


@pytest.fixture
def run(server):
    def run(script):
        response = post(server, script)
        assert response.status_code == 200, response.text + server.log()[-2000:]
        return response.json()

    return run


def test_a_stream_is_the_whole_answer_in_pieces(run):
    whole, pieces, before, after, decoded = run("""
        const question = "What is the capital of France?";
        const options = {temperature: 0, logprobs: 2};
        const whole = await llm.chat("smol", question, options);
        const stream = llm.streamChat("smol", [llm.user(question)], options);
        const [pieces, before] = [[], stream.finishReason];
        for await (const text of stream) pieces.push(text);
        const decoded = await llm.detokenize("smol", whole.tokens);
        return [whole, pieces, before, await stream.result(), decoded];
    """)
    assert "Paris" in whole["text"] == "".join(pieces) == decoded
    assert (len(pieces) > 3, before, after) == (True, None, whole)
    assert whole["message"] == {"role": "assistant", "content": whole["text"]}
    assert whole["finishReason"] == "stop"
    assert "".join(token["text"] for token in whole["logprobs"]).startswith(whole["text"])
    assert {len(token["alternatives"]) for token in whole["logprobs"]} == {2}


def test_leaving_a_loop_or_a_block_stops_the_model(run, remote):
    remote.script[:] = [stream(delta(content="Hi"), then="stall")]
    assert run("""
        const left = llm.streamChat("far", "Hi");
        for await (const text of left) break;
        const unread = built.within(llm.streamChat("tiny", "Hi"));
        return [left.finishReason, left.close().text, unread.finishReason];
    """) == ["cancelled", "Hi", "cancelled"]
    assert remote.hung_up.wait(60)


def test_calls_that_are_awaited_together_run_together(run, remote):
    def after_both(handler):
        eventually(lambda: len(remote.received) == 2)
        stream(delta(content="Hi"), delta("stop"), USAGE, DONE)(handler)

    remote.received.clear()
    remote.script[:] = [after_both]
    script = (
        'return (await Promise.all(["a", "b"].map((x) => llm.chat("far", x)))).map((x) => x.text)'
    )
    assert run(script) == ["Hi", "Hi"]


def test_every_option_and_part_of_a_chat_reaches_the_model(run, remote):
    remote.script[:] = [stream(delta(content="Hi"), delta("stop"), USAGE, DONE)]
    run("""
        const call = {id: "c1", name: "f", arguments: {a: 1}};
        await llm.chat("far", [
            llm.system("Be brief."),
            llm.user("Look", llm.image(new Uint8Array([137, 80, 78, 71, 13, 10, 26, 10]))),
            {role: "assistant", content: "", thought: "Hm.", toolCalls: [call]},
            {role: "tool", content: "7", toolCallId: "c1"},
        ], {
            maxTokens: 9, temperature: 0.5, topK: 7, topP: 0.25, minP: 0.125, seed: 2 ** 40,
            presencePenalty: 0.75, frequencyPenalty: 1, logitBias: {5: -2}, thinking: false,
            stop: undefined,
            templateArguments: {tone: "dry"}, toolChoice: "auto", parallelToolCalls: false,
            tools: [{name: "f", strict: true, parameters: z.object({a: z.number()})}],
        });
    """)
    body = remote.received[-1].body
    expected = {"temperature": 0.5, "top_k": 7, "top_p": 0.25, "min_p": 0.125, "seed": 2**40}
    expected |= {"presence_penalty": 0.75, "frequency_penalty": 1, "logit_bias": {"5": -2}}
    expected |= {"parallel_tool_calls": False}
    assert {name: body.get(name) for name in expected} == expected
    assert body["chat_template_kwargs"] == {"tone": "dry", "enable_thinking": False}
    system, user, assistant, result = body["messages"]
    assert (system["content"], result["tool_call_id"]) == ("Be brief.", "c1")
    assert user["content"][1]["image_url"]["url"] == "data:image/png;base64,iVBORw0KGgo="
    assert json.loads(assistant["tool_calls"][0]["function"]["arguments"]) == {"a": 1}
    assert "Hm." in assistant.values()
    assert body["tools"][0]["function"]["strict"]
    assert body["tools"][0]["function"]["parameters"] == {
        "type": "object",
        "properties": {"a": {"type": "number"}},
        "required": ["a"],
        "additionalProperties": False,
    }


def test_thought_and_tool_calls_come_in_pieces_or_whole(run, remote):
    said = [
        delta(reasoning_content="Let me "),
        delta(reasoning_content="see."),
        delta(content="So"),
    ]
    said += [called(0, '{"city": ', "weather", "c1"), called(0, '"Lyon"}'), delta("tool_calls")]
    remote.script[:] = [stream(*said, USAGE, DONE)]
    pieces, streamed, whole, result = run("""
        const run = async ({city}) => ({city, degrees: 21});
        const parameters = z.object({city: z.string().toUpperCase()});
        const tools = [llm.tool({name: "weather", parameters, run})];
        const [stream, pieces] = [llm.streamChat("far", "Hi", {tools}), []];
        for await (const piece of stream.pieces()) pieces.push(piece);
        const whole = await llm.chat("far", "Hi", {tools});
        return [pieces, stream.close(), whole, await llm.callTool(whole.toolCalls[0], tools)];
    """)

    def joined(kind, key):
        return "".join(piece[key] for piece in pieces if piece["type"] == kind)

    assert (joined("thought", "text"), joined("text", "text")) == ("Let me see.", "So")
    assert json.loads(joined("toolCall", "arguments")) == {"city": "Lyon"}
    assert (pieces[-1]["index"], pieces[-1]["id"], pieces[-1]["name"]) == (0, "c1", "weather")
    calls = [{"id": "c1", "name": "weather", "arguments": {"city": "Lyon"}}]
    assert (streamed, whole["finishReason"]) == (whole, "tool_calls")
    message = {"role": "assistant", "content": "So", "thought": "Let me see.", "toolCalls": calls}
    assert whole["message"] == message
    assert result == {"role": "tool", "content": '{"city":"LYON","degrees":21}', "toolCallId": "c1"}


def test_a_real_model_is_held_to_a_schema_a_tool_a_regex_or_a_choice(run):
    person, written, call, digits, choice, refused, cut = run("""
        const ask = "Ada is 36 and lives in London. Describe her in JSON.";
        const [greedy, city] = [{temperature: 0}, z.enum(["London", "Rome"])];
        const Person = z.object({name: z.string().max(12), age: z.int(), city});
        const tools = [{name: "find", parameters: Person.pick({city: true})}];
        return [
            await llm.extract("smol", ask, Person.transform((x) => Object.keys(x).join()), greedy),
            await llm.extract("smol", ask, {type: "integer", minimum: 5, maximum: 5}),
            (await llm.chat("smol", ask, {tools, toolChoice: "required", ...greedy})).toolCalls[0],
            (await llm.infer("smol", "Pi is", {regex: /\\d\\.\\d{3}/})).text,
            (await llm.infer("smol", [1, 2], {choices: ["Yes", "No"]})).text,
            await failure(() => llm.extract("smol", ask, z.boolean().refine(() => false, "never"))),
            await failure(() => llm.extract("smol", ask, Person, {maxTokens: 2})),
        ];
    """)
    assert (person, written, call["name"], [*call["arguments"]]) == (
        "name,age,city",
        5,
        "find",
        ["city"],
    )
    assert re.fullmatch(r"\d\.\d{3}", digits)
    assert choice in ("Yes", "No")
    assert refused == ["InvalidInputError", "the answer did not pass the schema's checks (never)"]
    assert cut[0] == "TooLongError"


def test_a_regexp_means_what_it_does_in_javascript(run):
    """A hot model with random weights takes any token that it is allowed."""
    assert (
        run(r"""
        const regex = /^\w{4}\/[\d-]{3}\\d$/;
        const ask = (_, seed) => llm.infer("tiny", "Hi", {regex, seed, temperature: 9, topK: 0});
        const answers = await Promise.all(Array.from({length: 8}, ask));
        return answers.map(({text}) => regex.test(text) || text);
    """)
        == [True] * 8
    )


def test_embeddings_and_reranking(run):
    shape, similar, none, ranked = run("""
        const texts = ["A cat sleeps.", "A kitten naps.", "Taxes are due."];
        const {embeddings, packed, dimensions, truncated} =
            await llm.generateEmbeddings("minilm", texts);
        const {results} = await llm.rerank("reranker", "cats", texts);
        const dot = (a, b) => a.reduce((sum, value, at) => sum + value * b[at], 0);
        return [
            [dimensions, packed.length, truncated, embeddings[2] instanceof Float32Array],
            embeddings.map((each) => dot(each, embeddings[0])),
            (await llm.generateEmbeddings("minilm", [])).embeddings,
            results.map((x) => [x.score, x.document === texts[x.index]]),
        ];
    """)
    assert (shape, none) == ([384, 3 * 384 * 4, [], True], [])
    assert similar[0] == pytest.approx(1, abs=1e-3)
    assert similar[1] > 0.5 > similar[2]
    assert ranked == sorted([[score, True] for score, _ in ranked], reverse=True)
    assert len(ranked) == 3


def test_a_context_decodes_as_the_hosts_loop_does(run):
    own, hosts, scores, closed = run("""
        const context = await llm.Context.open("smol", "The capital of France is");
        const [fork, start] = [context.fork(), context.length];
        let [next] = await context.candidates();
        for (let step = 0; step < 3; step++) [[next]] = await llm.advance([[context, next.id]]);
        const own = context.tokens.slice(start);
        context.truncate(start);
        const scores = await context.score([" Paris", " banana"]);
        const {tokens} = await fork.infer({temperature: 0, maxTokens: 3});
        return [own, tokens, scores, await failure(() => built.within(context).append(1))];
    """)
    assert (own, len(own)) == (hosts, 3)
    assert 0 > scores[0] > scores[1]
    assert closed == ["InvalidInputError", "the context has been closed; open or fork another"]


@pytest.mark.parametrize(
    ("call", "name", "says"),
    [
        ('llm.infer("other", "Hi")', "DeniedError", "other"),
        ('llm.infer("tiny", "Hi there ".repeat(5000))', "TooLongError", "shorten it"),
        ('llm.generateEmbeddings("tiny", "Hi")', "UnsupportedError", "tiny"),
        ('llm.infer("tiny", "Hi", {maxTokens: -1})', "InvalidInputError", "maxTokens must be"),
        ('llm.infer("tiny", "Hi", {topK: 1.5})', "InvalidInputError", "topK must be a whole"),
        ('llm.infer("tiny", "Hi", {topP: "1"})', "InvalidInputError", "topP must be a number"),
        ('llm.infer("tiny", "Hi", {max_tokens: 1})', "TypeError", "no option max_tokens"),
        ('llm.infer("tiny", "Hi", {regex: "a", choices: ["a"]})', "InvalidInputError", "only one"),
        ('llm.infer("tiny", null)', "InvalidInputError", "must be an array"),
        ('llm.infer("tiny", [2 ** 32])', "InvalidInputError", "a token id"),
        ('llm.chat("tiny", [{role: "user"}])', "InvalidInputError", "content must be a string"),
        ('llm.chat("tiny", [{role: "a", tool_calls: []}])', "InvalidInputError", "toolCalls"),
        ('llm.callTool({name: "f"}, [{name: "f"}])', "InvalidInputError", "`run`"),
        ('keyValue.open("other")', "KeyValueError", "key_value_stores"),
        ('keyValue.open().set("k", 5)', "TypeError", "a string or a Uint8Array"),
        ("keyValue.open().get(5)", "TypeError", "string"),
        ('built.within(keyValue.open()).get("k")', "KeyValueError", "closed"),
        ('sqlite.open("other")', "SqliteError", "sqlite_databases"),
        ('sqlite.open().execute("SELEC")', "SqliteError", "syntax error"),
        ('sqlite.open().execute("SELECT ?", [undefined])', "TypeError", "cannot store"),
        ('sqlite.open().execute("SELECT ?", [2n ** 63n])', "RangeError", "64 bits"),
        ('variables.get("absent")', "VariableError", "absent"),
        ('new http.Event("", {name: "a\\nb"})', "TypeError", "line break"),
    ],
)
def test_a_failure_is_an_error_that_names_its_cause(run, call, name, says):
    kind, message = run(f"return failure(() => {call})")
    assert kind == name
    assert says in message


def test_what_the_host_gives_passes_instanceof(run):
    """The bindings make their values in another realm."""
    assert (
        run("""
        const foreign = (value, path) => Object(value) !== value ? [] : value instanceof Object
            ? Object.entries(value).flatMap(([key, each]) => foreign(each, `${path}.${key}`))
            : [path];
        const [store, context] = [keyValue.open(), await llm.Context.open("tiny", "Hi")];
        await store.set("bytes", new Uint8Array([0, 255]));
        return foreign([
            llm.models(), await llm.tokenize("tiny", "Hi"), await store.keys(),
            await store.get("bytes"), await sqlite.open().execute("SELECT x'00'"),
            await llm.infer("tiny", "Hi", {maxTokens: 1, logprobs: 1}),
            await llm.generateEmbeddings("minilm", "a"), await llm.rerank("reranker", "a", ["b"]),
            await context.candidates(), await context.score(["a"]), context.tokens,
            await context.scoreTokens(["a"]), await llm.advance([[context, 5]]),
        ], "");
    """)
        == []
    )


def test_handles_are_freed_whether_a_call_works_or_fails(run, server):
    assert run(f"""
        for (let round = 0; round < {HANDLES + 1}; round++) {{
            await llm.chat("tiny", "Hi", {{maxTokens: 1}});
            for await (const text of llm.stream("tiny", "Hi", {{maxTokens: 2}})) break;
            await llm.countTokens("tiny", [llm.user("Hi")]);
            await failure(() => llm.chat("other", "Hi"));
            await failure(() => llm.chat("tiny", "Hi", {{topK: -1}}));
            await failure(() => llm.chat("tiny", [{{role: "user"}}]));
            await failure(() => llm.Context.open("tiny", [-1]));
            await llm.generateEmbeddings("minilm", "a");
            await llm.rerank("reranker", "a", ["b"]);
            await failure(() => http.fileResponse("/site", "/absent"));
            built.within(keyValue.open());
        }}
        return true;
    """)
    hoard = f"return Array.from({{length: {HANDLES}}}, () => keyValue.open()).length"
    assert post(server, hoard).status_code == 500


def test_state_outlives_a_request(run):
    run("""
        const store = keyValue.open();
        await store.update({text: "\\ufeffé😀", bytes: new Uint8Array([0, 255]), empty: ""});
        await store.set("gone", "");
        await store.update(new Map([["mapped", "m"]]));
        await store.setJson("json", {a: [null]});
        await store.delete("gone");
        await store.increment("count", 5);
    """)
    assert run("""
        const store = keyValue.open();
        return [
            (await store.keys()).filter((key) => key !== "fail"),
            await store.getText("text"), [...await store.get("bytes")],
            await store.getText("empty"), await store.getJson("json"),
            await store.has("gone"), await store.get("gone") === undefined,
            await store.increment("count"), variables.get("greeting"), llm.models(),
        ];
    """) == [
        ["bytes", "count", "empty", "json", "mapped", "text"],
        *("\ufeffé😀", [0, 255], "", {"a": [None]}, False, True, 6, "héllo"),
        ["far", "minilm", "reranker", "smol", "tiny"],
    ]


def test_sqlite_keeps_each_kind_of_value_and_whole_transactions(run):
    assert run("""
        const database = sqlite.open();
        await database.execute("CREATE TABLE t (v)");
        const insert = (value) => database.execute("INSERT INTO t VALUES (?)", [value]);
        const vector = new Float32Array([0, 1]).subarray(1);
        const values = [-7, 1.5, -(2n ** 60n), "é", vector, true, null];
        await database.transaction(() => Promise.all(values.map(insert)));
        const counts = [database.lastInsertRowid, database.changes];
        await failure(() => database.transaction(() => insert(0).then(() => insert({}))));
        const rows = await database.execute("SELECT v, typeof(v) AS kind FROM t");
        return [counts, ...rows.map(({v, kind}) => `${kind} ${typeof v} ${v}`)];
    """) == [
        [7, 1],
        *("integer number -7", "real number 1.5", f"integer bigint {-(2**60)}", "text string é"),
        *("blob object 0,0,128,63", "integer number 1", "null object null"),
    ]


HONO = """return new Hono().post("/script/:name", (c) => streamSSE(c, async (events) => {
    for await (const data of answer) await events.writeSSE({data});
})).fetch(request)"""
OWN_STREAM = r"""return new Response(new ReadableStream({async start(controller) {
    for await (const text of answer)
        controller.enqueue(new TextEncoder().encode(`${new http.Event(text)}`));
}}), {headers: {"content-type": "text/event-stream"}})"""


@pytest.mark.parametrize("respond", ["return http.eventResponse(answer)", HONO, OWN_STREAM])
def test_an_event_leaves_while_the_guest_waits_for_the_next(server, remote, respond):
    remote.hung_up.clear()
    remote.script[:] = [stream(delta(content="a\nb"), then="stall")]
    script = f'const answer = llm.streamChat("far", "Hi"); {respond}'
    with server.client.stream("POST", "/script/x", content=script) as response:
        assert response.headers["content-type"] == "text/event-stream"
        assert next(response.iter_text()) == "data: a\ndata: b\n\n"
    assert remote.hung_up.wait(60)


def test_an_error_is_a_status_before_the_first_piece_and_a_cut_after_it(server, remote):
    script = 'return http.streamResponse(llm.streamChat("far", "Hi"))'
    remote.script[:] = [reply({"error": {"message": "slow down"}}, 503, retry_after=3)]
    refused = post(server, script)
    assert (refused.status_code, refused.headers["retry-after"]) == (503, "3")
    late = """return http.streamResponse((async function* () {
        const store = keyValue.open();
        yield "Hi";
        while (!await store.has("fail")) await new Promise((resume) => setTimeout(resume, 20));
        throw new Error();
    })())"""
    with server.client.stream("POST", "/script/x", content=late) as response:
        pieces = response.iter_text()
        assert next(pieces) == "Hi"
        post(server, 'await keyValue.open().set("fail", "")')
        with pytest.raises(httpx.RemoteProtocolError):
            next(pieces)
    crashed = post(server, 'throw new RangeError("not for clients")')
    assert (crashed.status_code, "not for clients" in crashed.text) == (500, False)
    server.logged("RangeError: not for clients")
    teapot = post(server, 'throw new http.HttpError(418, "tea")')
    assert (teapot.status_code, teapot.text) == (418, "tea\n")
    for status in (204, 205, 304):
        bodiless = post(server, f"throw new http.HttpError({status})")
        assert (bodiless.status_code, bodiless.text) == (status, "")


def test_bytes_that_are_sent_stay_whole_for_their_owner(server):
    script = """const bytes = new TextEncoder().encode("abc");
        return http.streamResponse([bytes.subarray(1), "", bytes, bytes])"""
    assert post(server, script).text == "bcabcabc"


def test_files_are_served_from_their_folder_alone(server):
    def get(path):
        return post(server, f'return http.fileResponse("/site", "{path}")')

    page = get("/caf%C3%A9/")
    assert (page.text, page.headers["content-type"]) == (PAGE, "text/html; charset=utf-8")
    assert get("/large.bin").content == LARGE
    paths = [
        "/",
        "/absent",
        "/../secret.txt",
        "/%2e%2e%2fsecret.txt",
        "/large.bin/x",
        "/%00",
        "/%ff",
    ]
    assert [get(path).status_code for path in paths] == [404] * 6 + [400]


def test_route_parameters_fetch_and_unicode_properties(server):
    script = """
        const inner = await fetch("http://self.alt/script/y", {method: "POST", body: "return 7"});
        const letters = ["éж", "a1"].map((x) => built.letters.test(x));
        return [http.parameters(request), await inner.json(), letters];
    """
    assert post(server, script, "a%20b").json() == [{"file_name": "a b"}, 7, [True, False]]
