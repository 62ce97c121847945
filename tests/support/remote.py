"""What a mock of an OpenAI server says, and calls on a back end."""

import pytest

from tests.support.mock_server import stream
from wasmllm.calls import Deadline, drain
from wasmllm.errors import InferenceError

OPEN_AI = 'api_type = "open_ai"\n'
DONE = b"data: [DONE]\n\n"
USAGE = {"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": 2}}


def delta(finish_reason=None, **content):
    return {"choices": [{"delta": content, "finish_reason": finish_reason}]}


def called(index, arguments, name=None, id=None):
    call = {"index": index, "id": id, "function": {"name": name, "arguments": arguments}}
    return delta(tool_calls=[call])


ANSWER = stream(delta(content="Hi"), delta("stop"), USAGE, DONE)


def complete(backend, asked):
    return drain(backend.submit(asked), Deadline(120))


def failure(*arguments):
    with pytest.raises(InferenceError) as caught:
        complete(*arguments)
    return caught.value
