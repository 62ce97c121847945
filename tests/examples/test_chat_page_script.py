"""The chat page by itself, in a real browser. The test writes each answer, at its own pace."""

import functools
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect

from tests.support.guests import ROOT

MARKUP = '<img src="x" onerror="window.ran = true"><b>bold</b> &amp;'
PHONE = {"width": 360, "height": 640}
DONE = {"finish_reason": "stop", "tokens": 2}
SCRIPTED_APP = """
    window.realFetch = fetch.bind(window);
    window.asked = [];
    window.fetch = async (url, {body, signal}) => {
        asked.push(JSON.parse(body).messages.map((message) => message.content));
        return new Response(new ReadableStream({start(stream) {
            signal.onabort = () => stream.error(signal.reason);
            window.cut = () => stream.error(new TypeError("network error"));
            const write = (text) => stream.enqueue(new TextEncoder().encode(text));
            window.say = (event) => write(`data: ${JSON.stringify(event)}\\n\\n`);
        }}));
    };
"""
FROM_THE_END = "(main) => main.scrollHeight - main.scrollTop - main.clientHeight"
TWO_FRAMES = "new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))"


@pytest.fixture(scope="module")
def site():
    files = functools.partial(
        SimpleHTTPRequestHandler, directory=ROOT / "examples/chat-page/static"
    )
    with ThreadingHTTPServer(("127.0.0.1", 0), files) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def page(site, tab):
    tab.add_init_script(SCRIPTED_APP)
    tab.goto(site)
    return tab


def send(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")
    return page.locator(".assistant").last


def say(page, *events):
    for event in events:
        page.evaluate("(event) => say(event)", {"text": event} if isinstance(event, str) else event)
    page.evaluate(TWO_FRAMES)


def test_markup_stays_text(page):
    reply = send(page, MARKUP)
    say(page, {"thought": MARKUP}, MARKUP[:9], MARKUP[9:], DONE)
    expect(reply.locator(".note")).to_contain_text("2 tokens")
    page.evaluate("fetch = realFetch")
    page.route("**/api/chat", lambda route: route.fulfill(status=500, body=MARKUP), times=1)
    send(page, "again")
    expect(page.get_by_role("alert")).to_have_text(MARKUP)
    assert page.locator(".text, .thought .markdown").all_text_contents() == [MARKUP] * 3
    assert page.locator("img, b").count() == 0


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        ("# A\n**b** *c* ~~d~~", "<h3>A</h3><p><strong>b</strong> <em>c</em> <del>d</del></p>"),
        ("A\n===\nB\n---\nc", "<h3>A</h3><h4>B</h4><p>c</p>"),
        ("**a *b***", "<p><strong>a <em>b</em></strong></p>"),
        ("a_b_c, 2 * 3 * 4, 2*3*4, \\*d\\*", "<p>a_b_c, 2 * 3 * 4, 2*3*4, *d*</p>"),
        ("`**<i>**`", "<p><code>**&lt;i&gt;**</code></p>"),
        ("```py\n  a\n\n# b\n```\nc", "<pre><code>  a\n\n# b</code></pre><p>c</p>"),
        ("```\nunfinished", "<pre><code>unfinished</code></pre>"),
        (
            "3. a\n   - b\n\n4. c",
            "<ol><li><p>a</p><ul><li><p>b</p></li></ul></li><li><p>c</p></li></ol>",
        ),
        ("> a\r\n\r\n---", "<blockquote><p>a</p></blockquote><hr>"),
        (
            "| a | b |\n|---|:-:|\n| c | d |",
            "<table><tr><th>a</th><th>b</th></tr><tr><td>c</td><td>d</td></tr></table>",
        ),
        ("See https://a.test/b.", '<p>See <a href="https://a.test/b">https://a.test/b</a>.</p>'),
        ("![a](https://a.test/b_(c))", '<p><a href="https://a.test/b_(c)">a</a></p>'),
        ("[a](javascript:alert(1)) [b](data:,)", "<p>[a](javascript:alert(1)) [b](data:,)</p>"),
    ],
)
def test_markdown_is_rendered_however_it_is_split(page, written, shown):
    reply = send(page, "Hi")
    say(page, written[:3])
    say(page, written[3:], DONE)
    bare = """(text) => {
        for (const each of text.querySelectorAll("*"))
            for (const name of each.getAttributeNames())
                if (name !== "href") each.removeAttribute(name);
        return text.innerHTML;
    }"""
    assert reply.locator(".text").evaluate(bare) == shown


def test_any_text_renders_to_harmless_elements_and_loses_no_word(page):
    faults = page.evaluate(r"""async () => {
        const {renderMarkdown} = await import("./markdown.js");
        const parts = [..."*_`[]()>|#-~\\ \n\n\t", "**", "\n```\n", "1. ", "- ", " ж "];
        parts.push("<script>", "(javascript:x)");
        let seed = 1;
        const pick = () => parts[(seed = (seed * 48271) % 2147483647) % parts.length];
        const texts = Array.from({length: 2000}, () => Array.from({length: 30}, pick).join(""));
        texts.push(...parts.map((part) => part.repeat(3000) + " ж"));
        const safe = "p,h3,h4,h5,h6,ul,ol,li,pre,code,blockquote,hr,table,tr,th,td,strong,em,del";
        return texts.filter((text) => {
            const parent = document.createElement("div");
            renderMarkdown(parent, text);
            const words = (each) => each.split("ж").length;
            const kept = words(text.replace(/(```|~~~).*/g, "")) <= words(parent.textContent);
            return !kept || parent.querySelector(`:not(${safe})`);
        });
    }""")
    assert faults == []


def test_a_question_that_cannot_be_sent_stays_in_the_box(page):
    page.evaluate("fetch = realFetch")
    page.route("**/api/chat", lambda route: route.abort("connectionrefused"))
    send(page, "Anyone there?")
    expect(page.get_by_role("alert")).to_contain_text("your message was not sent")
    expect(page.get_by_label("Message")).to_have_value("Anyone there?")
    expect(page.locator(".message")).to_have_count(0)


def test_an_answer_that_is_cut_off_stays_and_says_so(page):
    reply = send(page, "Hi")
    say(page, "Hel")
    page.evaluate("cut()")
    expect(reply.locator(".error")).to_contain_text("cut off")
    expect(reply.locator(".text")).to_have_text("Hel")


@pytest.mark.parametrize(
    ("text", "direction"),
    [
        ("מה זה Python בכלל?", "rtl"),
        ("Python היא שפת תכנות.", "rtl"),
        ("ما هي لغة Python؟", "rtl"),
        ("שלום is a word for peace.", "ltr"),
    ],
)
def test_text_runs_in_the_direction_of_most_of_its_words(page, text, direction):
    send(page, text)
    say(page, text)
    page.get_by_label("Message").fill(text)
    for shown in ("textarea", ".user .text", ".assistant .text p"):
        expect(page.locator(shown)).to_have_css("direction", direction)


def test_a_double_click_sends_and_does_not_stop(page):
    page.get_by_label("Message").fill("Hi")
    page.get_by_role("button", name="Send").dblclick()
    say(page, "Hello")
    expect(page.locator(".assistant .text")).to_have_text("Hello")
    page.get_by_label("Message").fill("A draft")
    page.get_by_role("button", name="Stop").dblclick(delay=50)
    expect(page.locator(".note")).to_have_text("Stopped")
    assert page.evaluate("asked") == [["Hi"]]


def test_a_reload_keeps_the_conversation_and_the_draft(page):
    send(page, "One")
    say(page, "First", DONE)
    send(page, "Two")
    say(page, "Unfinished")
    page.get_by_label("Message").fill("Three")
    page.reload()
    expect(page.locator(".text")).to_have_text(["One", "First", "Two", "Unfinished"])
    page.get_by_label("Message").press("Enter")
    assert page.evaluate("asked") == [["One", "First", "Two", "Unfinished", "Three"]]
    page.reload()
    expect(page.get_by_label("Message")).to_have_value("Three")
    page.get_by_role("button", name="New chat").click()
    page.reload()
    expect(page.locator("#welcome")).to_be_visible()


def test_pasted_code_keeps_its_indentation(page):
    code = "    if a:\n        b()"
    send(page, f" \n{code}\n")
    assert page.evaluate("asked") == [[code]]
    assert page.locator(".user .text").inner_text() == code


def test_the_view_follows_on_a_phone_until_the_reader_scrolls_up(page):
    page.set_viewport_size(PHONE)
    main, lines = page.locator("main"), "A line.\n" * 40
    send(page, "Hi")
    say(page, lines)
    page.get_by_label("Message").fill("A long draft, which makes the box grow. " * 8)
    say(page, lines, "\n```\n" + "wide " * 80 + "\n```\n" + "x" * 200)
    assert main.evaluate(FROM_THE_END) < 2
    assert main.evaluate("(main) => main.scrollWidth") == PHONE["width"]
    main.evaluate("(main) => main.scrollBy(0, -100)")
    say(page, lines)
    assert main.evaluate(FROM_THE_END) > 500
