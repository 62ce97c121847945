"""The models themselves over HTTP: OpenAI's API and Spin's remote protocol."""

from wasmllm.api.keys import Keys
from wasmllm.api.origins import Origins
from wasmllm.api.server import ModelServer

__all__ = ["Keys", "ModelServer", "Origins"]
