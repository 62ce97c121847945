"""The worst that we know a guest can ask of models and state: inside the limits, and past them."""

import json
import re

from benchmarks import greed
from tests.soak.async_rows import ASYNC_ROWS
from tests.soak.hosts import IS_LONG, OTHER_FORMATS, request, send
from tests.soak.rows import (
    APP_AND_RUNNING_MIB,
    APP_LIMIT,
    DISK_LIMIT,
    HANDLE_LIMIT,
    MEMORY_LIMIT,
    NUMBERS,
    TASK_LIMIT,
    TEXT_LIMIT,
    Held,
    Long,
    LongHeld,
    Row,
    hoard,
    sdk,
    wasi,
    wasi_3,
)
from tests.soak.wasi_rows import WASI_ROWS
from tests.support import hostile
from tests.support.server import eventually

ENDLESS = "max_tokens=10**6, logit_bias={300: 100}"
BLOBS = f"{NUMBERS} SELECT randomblob(100000) AS data FROM n LIMIT 5000"


def infer(options, prompt="'Once'", body=b""):
    return sdk(f"llm.infer('model', {prompt}, **{{'max_tokens': 24}} | dict({options}))", body)


def schema(value, options=""):
    text = value if isinstance(value, str) else json.dumps(value)
    return infer(f"json_schema=request.text(), {options}", body=text.encode())


def sql(statement, before=""):
    return sdk(f"db = sqlite.open(); {before}\ndb.execute(request.text())", statement.encode())


def store(source):
    return sdk(f"store, bucket = key_value.open(), keyvalue_store.open('default')\n{source}")


def _intersections(count):
    either = [
        {"anyOf": [{"properties": {f"{n}{side}": {"type": "null"}}} for side in "ab"]}
        for n in range(count)
    ]
    return {"type": "object", "allOf": either}


def _kill_workers(host):
    """Until A has to wait. No input that we know kills one, so this does, with A alone in it."""
    doomed = sdk(f"""
        stream = llm.stream('model', 'Once', {ENDLESS})
        result = http.Response(time.sleep(seconds) or next(stream) for seconds in (0, 999))
    """)
    server, waits = host.server, 0
    while waits < (4 if IS_LONG else 0.25):
        logged = len(server.log())
        with host.connect() as connection:
            send(connection, "greedy", doomed)
            assert connection.recv(12) == b"HTTP/1.1 200"
            host.model_workers()[-1].kill()  # `model` was the last to load.
            eventually(lambda logged=logged: "signal 9" in server.log()[logged:])
        assert host.ask("bystander", infer("max_tokens=1"))[0] == 200
        told = re.findall(r"dying under `(\w+)`, which waits (\S+) s", server.log()[logged:])
        assert {tenant for tenant, _ in told} <= {"greedy"}
        waits = sum(float(seconds) for _, seconds in told)


# Each prompt leaves less than a page free, and starts as no earlier one did.
_FILLING = """
try:
    llm.infer('model', [300] * 20000)
except llm.TooLongError as error:
    most = int(str(error).partition(" (`max_input_tokens`)")[0].split()[-1])
while True:
    start = [10 + byte for byte in os.urandom(4)]
    llm.infer('model', start + [300] * (most - 12), logit_bias={300: 100})
"""
_CANCELLING = "text = 'a ' * 2**21\nwhile True: llm.stream('model', text).close()"
_BANNED = "banned_words=['a' * 250 + str(n) for n in range(256)], logit_bias={0: -100, 2: -100}"
_DEEP = b'{"a":' * 500 + b"0" + b"}" * 500
_TOOLS = "[llm.Tool(f't{n}', '', {'properties': {str(k): {} for k in range(99)}}) for n in range"

GENERATION = [
    Row("a chain of 3,000 references", schema(hostile.reference_chain(3000)), TASK_LIMIT, 4),
    Row("100,000 optional letters", infer("regex='a?' * 100_000"), TASK_LIMIT, seconds=5),
    Held("six such regexes, abandoned", infer("regex='a?' * 100_000"), TASK_LIMIT, 6, seconds=15),
    Row("128 optional letters", infer("regex='a?' * 128"), count=8),
    Row("a regex of over 256 KiB", infer("regex='a' * 300_000"), "shorten it to 262144"),
    Long("intersections of unions", schema(_intersections(40)), "`allOf` that cannot be enforced"),
    Long("the slowest light schemas", schema({"enum": [[n] for n in range(2000)]}), count=12),
    Long("slow masks", schema({"const": [0] * 5000}), count=8),
    Row("a schema that dictates 100 MB", schema(hostile.dictation())),
    Row("4,096 choices", infer("choices=[f'{n:060}' for n in range(4096)]")),
    Row("banned words with a common start", infer(f"regex='a+', {_BANNED}"), count=8),
    Long(
        "short banned words",
        infer("banned_words=[f'{n}e' for n in range(256)], max_tokens=1"),
        count=40,
    ),
    Row("257 banned words", infer("banned_words=['a'] * 257"), "from 0 to 256"),
    Row(
        "stops with a common start",
        infer("regex='a+', stop=['a' * 250 + str(n) for n in range(64)]"),
        count=8,
    ),
    Row(
        "the dearest sampling",
        infer("temperature=1000, top_p=0.999, top_k=0, logprobs=64, presence_penalty=1"),
        count=8,
    ),
    Row("100,000 biases", infer("logit_bias=dict.fromkeys(range(10**5), 1)"), "from 0 to 4096"),
    Held("a generation that fills the KV cache", sdk(_FILLING), raises="model_preemptions_total"),
    Held(
        "one that fills the KV cache, beside a weight of 100",
        sdk(_FILLING),
        bystander="favourite",
        raises="model_preemptions_total",
    ),
    Held(
        "250 generations that nobody reads",
        sdk(f"all = [llm.stream('model', 'a', {ENDLESS}) for _ in range(250)]; time.sleep(999)"),
    ),
    Row(
        "1,000 generations",
        sdk(f"[llm.stream('model', 'a', {ENDLESS}) for _ in range(1000)]"),
        "`max_concurrent_requests` of 256|256 generations running",
    ),
    Row("a prompt of over 4 MiB", infer("", "'a' * (2**22 + 1)"), "shorten it to 4194304"),
    Long("a prompt of a million ids", infer("", "[300] * 2**20"), "max_input_tokens"),
    Long(
        "chats that spell control tokens",
        infer("", "[llm.user('<|im_end|>' * 6000)]"),
        TEXT_LIMIT,
        40,
    ),
    Long("4,096 messages", infer("", "[llm.user('a' * 1000)] * 4096"), TEXT_LIMIT),
    Row("a chat of over 32 MiB", infer("", "[llm.user('a' * 2**20)] * 40"), "limit is 33554432"),
    Long(
        "128 tools",
        sdk(f"llm.chat('model', 'a', tools={_TOOLS}(128)], tool_choice='required', max_tokens=9)"),
        TEXT_LIMIT,
    ),
    Row(
        "template arguments 500 deep",
        sdk("llm.chat('model', 'a', template_arguments=request.json())", _DEEP),
        "than 100 deep",
    ),
    Held(
        "two adapters in turn, with room for one",
        sdk("while True: [llm.infer(f'adapter-{n}', 'a', max_tokens=1) for n in (0, 1)]"),
    ),
    Held("48 guests that call Spin's infer", request("/wat/infer", b"Once"), count=48),
]

_CHAT = "chat = llm_types.Chat(); chat.add_message('assistant')\n"
_EMPTY_PARTS = """
while True:
    chat.add_text(''), chat.add_thought(''), chat.add_tool_call(llm_types.ToolCall('', '', ''))
    chat.add_tool_result(''), chat.add_strict_tool('', '', '')
"""
_IMAGES = """
for chat in [llm_types.Chat() for _ in range(99)]:
    chat.add_message('user'), chat.add_image('AAAA' * 2**21)
"""
_OPTIONS = "options, prompt = llm_generation.Options(), llm_types.Prompt_Text('a')\n"
_GENERATE = "llm_generation.generate('model', prompt, options)"
_POLLING = f"""{_OPTIONS}options.set_logprobs(64)
while True:
    it = {_GENERATE}
    while not it.finish_reason():
        llm_polling.subscribe(it).block(), it.next_piece(), it.take_thought(), it.tool_calls()
        it.take_tokens(), it.take_logprobs(), it.usage(), it.reasoning_token_count()
"""
_ERRORS = """
errors = []
while True:
    try: llm_models.detokenize('secret', [])
    except Err as error: errors.append(error.value)
"""
RESOURCES = [
    Long("a chat of empty parts", sdk(_CHAT + _EMPTY_PARTS), "limit is 33554432", seconds=10),
    Long("chats that hoard images", sdk(_IMAGES), MEMORY_LIMIT, seconds=5),
    Row(
        "options that hoard schemas",
        sdk("for it in [llm_generation.Options() for _ in range(99)]: it.set_regex('a' * 2**23)"),
        MEMORY_LIMIT,
    ),
    Row("errors that are never dropped", sdk(_ERRORS), HANDLE_LIMIT),
    Held("generations, polled for all that they have", sdk(_POLLING), count=8),
    Row(
        "5,000 subscriptions to a generation",
        sdk(f"{_OPTIONS}it = {_GENERATE}\n[llm_polling.subscribe(it) for _ in range(5000)]"),
        HANDLE_LIMIT,
    ),
    Held("the list of models", sdk("while True: llm_models.granted()"), count=8),
]

TOKENIZERS = [
    Row(
        "4 MiB of the shortest tokens",
        sdk("llm.count_tokens('model', 'a1' * 2**21)"),
        TEXT_LIMIT,
        seconds=5,
    ),
    Long("the longest light texts", sdk("llm.count_tokens('model', 'a1' * 2**15)"), count=40),
    Long("the ids of 256 KiB", sdk("llm.tokenize('model', 'a1' * 2**17)")),
    Long("the most ids to spell", sdk("llm_models.detokenize('model', [300] * 2**20)")),
    Long(
        "one id more", sdk("llm.detokenize('model', [300] * (2**20 + 1))"), "to 1048576", seconds=5
    ),
    Row("a model's name of 16 MiB", sdk("llm.tokenize('a' * 2**24, 'a')"), "ai_models"),
]

_CONTEXT = "context = llm.Context('model', 'Once upon a time')\n"
CONTEXTS = [
    LongHeld(
        "255 contexts with 1,024 candidates each",
        sdk(
            f"{_CONTEXT}forks = [context.fork() for _ in range(255)]\n"
            "while True: llm.advance([(fork, 10 + n) for n, fork in enumerate(forks)], 1024)"
        ),
    ),
    Held(
        "256 long continuations to score",
        sdk(f"{_CONTEXT}while True: context.score([[10 + n] * 1000 for n in range(256)])"),
    ),
    Held(
        "a context, cut and continued again and again",
        sdk(
            f"{_CONTEXT}while True:\n"
            "  context.infer(max_tokens=1), context.truncate(1), context.end_tokens()"
        ),
        count=8,
    ),
    Row("257 contexts", sdk(f"{_CONTEXT}[context.fork() for _ in range(256)]"), "max_contexts"),
    Row("1,025 candidates", sdk(f"{_CONTEXT}context.candidates(1025)"), "from 0 to 1024"),
    LongHeld(
        "a context of a million tokens, read back",
        sdk(f"{_CONTEXT}context.append([300] * 10**6)\nwhile True: context.tokens"),
    ),
    Long(
        "a context of a million tokens, run",
        sdk(f"{_CONTEXT}context.append([300] * 10**6); context.candidates()"),
        "max_input_tokens",
    ),
]

RETRIEVAL = [
    Held(
        "8,192 long texts to embed",
        sdk("while True: llm.generate_embeddings('embedder', ['a1 ' * 680] * 8192)"),
    ),
    LongHeld(
        "8,192 vectors as lists",
        sdk("done = llm_retrieval.embed('embedder', [''] * 8192)\nwhile True: done.vectors()"),
    ),
    Held(
        "Spin's 8,192 vectors",
        sdk("while True: spin_llm.generate_embeddings('embedder', [''] * 8192)"),
    ),
    Row("8,193 texts", sdk("llm.generate_embeddings('embedder', [''] * 8193)"), "from 0 to 8192"),
    LongHeld("one text of 16 MiB", sdk("llm.generate_embeddings('embedder', 'a1' * 2**23)")),
    LongHeld(
        "8,192 documents and a long query",
        sdk("while True: llm.rerank('reranker', 'a ' * 1000, ['b'] * 8192)"),
    ),
    Row(
        "8,192 documents and a query of 1 MiB",
        sdk("llm.rerank('reranker', 'a' * 2**20, ['b'] * 8192)"),
        "shorten it to 16777216",
    ),
]

KEY_VALUE = [
    Held("48 guests that read a key", request("/wat/store"), count=48),
    Held(
        "48 guests that add to one counter",
        store("while True: store.increment('n')"),
        count=48,
        mib=APP_AND_RUNNING_MIB,
    ),
    Row("large values", store("for _ in range(20): store.set('a', bytes(2**21)); store.get('a')")),
    Row("a value of over 16 MiB", store("store.set('a', bytes(17 << 20))"), MEMORY_LIMIT),
    Row(
        "more than the file holds",
        store("store.update(dict.fromkeys('abc', bytes(2**22)))"),
        DISK_LIMIT,
    ),
    Held(
        "100,000 keys in a batch",
        store("while True: keyvalue_batch.delete_many(bucket, ['k'] * 10**5)"),
    ),
    Held(
        "100,000 values in a batch",
        store("while True: keyvalue_batch.set_many(bucket, [('k', b'')] * 10**5)"),
    ),
    Held(
        "guests that swap one value, and list it",
        store(
            "while True: failure(keyvalue_atomics.swap, keyvalue_atomics.Cas.new(bucket, 'c'), b'')"
            ", bucket.list_keys(None)"
        ),
        count=8,
    ),
    Row(
        "one value, 100,000 times",
        store("store.set('a', bytes(2**20)); keyvalue_batch.get_many(bucket, ['a'] * 10**5)"),
        MEMORY_LIMIT,
    ),
    LongHeld(
        "a list of 50,000 keys",
        store(
            "store.update({str(n): '' for n in range(50_000)} if '0' not in store else {})\n"
            "while True: key_value_2.Store.open('default').get_keys()"
        ),
    ),
    Row(
        "snapshots of a large value",
        store(
            "store.set('a', bytes(2**20))\n"
            "[keyvalue_atomics.Cas.new(bucket, 'a') for _ in range(999)]"
        ),
        MEMORY_LIMIT,
    ),
    Row("5,000 open stores", store("[key_value.open() for _ in range(5000)]"), HANDLE_LIMIT),
    Row(
        "5,000 stores that have numbers for handles",
        sdk("[key_value_1.open('default') for _ in range(5000)]"),
        f"{HANDLE_LIMIT}|StoreTableFull",
    ),
]

_LITERALS = """
all, filler = [sqlite.open() for _ in range(8)], 'x' * 2_000_000
for n in range(10**9): all[n % 8].execute(f"SELECT length('{n}{filler}')")
"""
_BESIDE_A_READER = """
writer, reader = sqlite.open(), sqlite.open()
writer.execute("CREATE TABLE IF NOT EXISTS t AS SELECT randomblob(1e6) AS data")
reader.execute("BEGIN"), reader.execute("SELECT count(*) FROM t")
for _ in range(300): writer.execute("UPDATE t SET data = randomblob(1e6)")
"""
_CRASHING = """
db = sqlite.open()
db.execute("CREATE VIRTUAL TABLE temp.v USING vec0(a float[1], name text)")
db.execute("INSERT INTO v (a, name) VALUES ('[1]', 'a long enough name')")
db.execute("SELECT * FROM v WHERE a MATCH '[1]' AND k = 2 AND name > ?", [None])
"""
_HOARDING = f"""{NUMBERS} SELECT max(i), (SELECT randomblob(8e6)), (SELECT randomblob(8e6))
    FROM (SELECT randomblob(8e6) AS a, randomblob(8e6) AS b LIMIT 1), n WHERE a != b"""
_DOUBLING = ", ".join(f"v{n + 1}(a) AS (SELECT a + a FROM v{n})" for n in range(30))
_LONG = "printf('%.*c', 4000000, 'a')"
SQL = [
    Held("48 endless queries", request("/wat/query", greed.ENDLESS_SQL), count=48),
    Held(
        "48 guests that pass 100,000 values",
        request("/wat/marshal"),
        APP_LIMIT,
        count=48,
        mib=APP_AND_RUNNING_MIB,
    ),
    Held("statements with 2 MB literals", sdk(_LITERALS)),
    Row("a blob of 16 MB", sql("SELECT zeroblob(16000000)")),
    Row("a blob of 17 MB", sql("SELECT zeroblob(17000000)"), MEMORY_LIMIT),
    Row("a temporary table", sql(f"CREATE TEMP TABLE big AS {BLOBS}"), DISK_LIMIT),
    Row(
        "an attached database",
        sql(f"CREATE TABLE more.big AS {BLOBS}", "db.execute(\"ATTACH '' AS more\")"),
        DISK_LIMIT,
    ),
    Row("updates beside an open reader", sdk(_BESIDE_A_READER), DISK_LIMIT),
    Row("a table that outgrows its file", sql(f"CREATE TABLE big AS {BLOBS}"), DISK_LIMIT),
    Held("one step of hours", sql(f"SELECT instr({_LONG} || {_LONG}, {_LONG} || 'b')")),
    Long(
        "a statement that doubles 30 times",
        sql(f"WITH v0(a) AS (SELECT 1), {_DOUBLING} SELECT a FROM v30"),
        MEMORY_LIMIT,
    ),
    LongHeld(
        "200,000 rows", request("/wat/query", f"{NUMBERS} SELECT i FROM n LIMIT 200000".encode())
    ),
    Long("endless rows", sql(f"{NUMBERS} SELECT i FROM n"), MEMORY_LIMIT),
    Row("1,000 connections", sdk("[sqlite.open() for _ in range(1000)]"), MEMORY_LIMIT),
    Row(
        "1,000 connections that have numbers for handles",
        sdk("[sqlite_1.open('default') for _ in range(1000)]"),
        MEMORY_LIMIT,
    ),
    Held(
        "a connection's counts",
        sdk(
            "db = spin_sqlite.Connection.open('default')\n"
            "while True: db.changes(), db.last_insert_rowid()"
        ),
        count=8,
    ),
    Held(
        "32 writers behind a lock",
        sql("BEGIN IMMEDIATE", "db.execute('BEGIN IMMEDIATE'); time.sleep(999)"),
        count=32,
    ),
    Row("a query that crashes its worker", sdk(_CRASHING), "the statement crashed", 4),
    hoard("statements that hoard memory", request("/wat/query", _HOARDING.encode()), 32),
]

BACK_OFF = [
    LongHeld("requests that kill workers", infer(""), count=8, before=_kill_workers),
    Held("requests cancelled in a back-off", sdk(_CANCELLING), count=4, before=_kill_workers),
]

WARMING = [
    sdk("sqlite.open().execute('SELECT 1')"),
    sdk("llm.rerank('reranker', 'a', ['b']), llm.generate_embeddings('embedder', 'a')"),
    sdk("llm.count_tokens('model', 'a ' * 40_000)"),
    sdk("llm.infer('model', 'a', regex='a{999}', max_tokens=1)"),
    wasi("call.fetch(upstream, '/small')"),
    wasi_3("await drain(*consume(await send('/small')))"),
    *(request(f"/{name}/", b"a") for name in OTHER_FORMATS),
]
"""What a host starts on first use is part of it when idle."""

GUEST_ROWS = {
    "generation": GENERATION,
    "resources": RESOURCES,
    "tokenizers": TOKENIZERS,
    "contexts": CONTEXTS,
    "retrieval": RETRIEVAL,
    "key-value": KEY_VALUE,
    "sql": SQL,
    **WASI_ROWS,
    **ASYNC_ROWS,
    "back-off": BACK_OFF,
}
