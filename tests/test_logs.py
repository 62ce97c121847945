import json
import subprocess
import sys

FORGERY = "hello\nerror: forged \x1b[2J\u2028"


def logged(as_json):
    script = f"""if True:
        import logging
        from wasmllm.logs import configure_logging
        configure_logging("info", as_json={as_json})
        logging.getLogger("httpx").info("a URL with a secret")
        logging.getLogger("wasmllm.guest").info("%s", {FORGERY!r}, extra={{"fields": {{"n": 1}}}})
    """
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr


def test_text_cannot_forge_a_line_or_drive_the_terminal():
    assert logged(False) == "hello\\nerror: forged \\x1b[2J\\u2028\n"


def test_json_keeps_text_as_it_is():
    entry = json.loads(logged(True))
    assert (entry["message"], entry["level"], entry["n"]) == (FORGERY, "info", 1)
