from wasmllm.sandbox import Variant


class HttpError(Exception):
    """A case of wasi:http's `error-code`."""

    def __init__(self, case: str, payload: object = None) -> None:
        super().__init__(f"{case}: {payload}" if isinstance(payload, str) else case)
        self.code = Variant(case, payload)
