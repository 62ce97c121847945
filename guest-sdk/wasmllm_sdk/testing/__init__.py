"""Stand-ins for the host, so that a guest's code can be tested on ordinary Python."""

from wasmllm_sdk.testing._llm import FakeLlm, Request
from wasmllm_sdk.testing._state import FakeFetch, FakeKeyValue, FakeSqlite, FakeVariables

__all__ = ["FakeFetch", "FakeKeyValue", "FakeLlm", "FakeSqlite", "FakeVariables", "Request"]
