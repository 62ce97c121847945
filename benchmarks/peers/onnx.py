"""ONNX Runtime as a peer."""

import onnxruntime

from benchmarks.peers.encoder import Encoder

VERSION: str = onnxruntime.__version__


def encoder(file: str, tokenizer: str, threads: int) -> Encoder:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Its threads spin while it works, and must not go on doing so in our turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
    return Encoder(lambda feed: session.run(None, feed)[0], tokenizer)
