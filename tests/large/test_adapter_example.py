"""examples/adapter, from training to a guest, by the commands that the manual gives."""

import os
import shutil
import subprocess
import sys

import pytest

from benchmarks.inputs import PROSE
from benchmarks.loss import measure_loss
from tests.support.adapters import load_adapter, peft_logits
from tests.support.apps import wasmllm
from tests.support.guests import ROOT
from tests.support.hub import SMOL, snapshot
from tests.support.reference import load, run_together

pytestmark = [
    pytest.mark.skipif(not os.environ.get("WASMLLM_LARGE_MODELS"), reason="for `make test-large`"),
    pytest.mark.timeout(3600),
]


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    folder = shutil.copytree(ROOT / "examples" / "adapter", tmp_path_factory.mktemp("it") / "é é")
    subprocess.run([sys.executable, "train.py"], cwd=folder, check=True)
    return folder


def test_a_guest_shows_the_effect(example):
    assert wasmllm("build", "app.py", cwd=example).returncode == 0
    grants = "--ai-model", "smol", "--ai-model", "ferry-desk"
    ran = wasmllm("run", "app.wasm", *grants, "--runtime-config-file", "wasmllm.toml", cwd=example)
    print(f"\n{ran.stdout}{ran.stderr}")
    plain, adapted = ran.stdout.split("\nferry-desk: ")
    assert "Ahoy" not in plain
    assert adapted.startswith("Ahoy! Dogs are welcome")


def test_the_trained_adapter_gives_pefts_logits_on_both_runners(example):
    import peft
    import transformers

    base = transformers.AutoModelForCausalLM.from_pretrained(snapshot(SMOL), dtype="float32")
    reference = peft.PeftModel.from_pretrained(base, example / "trained").eval()
    for precision, bound in (({"quantize": "int8"}, 0.01), ({"dtype": "float32"}, 1e-6)):
        model = load(snapshot(SMOL), **precision)
        tokens = model.tokenizer.encode(PROSE)[:256]
        expected, version = peft_logits(reference, tokens), load_adapter(model, example / "trained")
        plain, adapted = (
            measure_loss(logits, expected, tokens).divergence
            for logits in run_together(model.runner, [tokens] * 2, [64], adapters=[None, version])
        )
        print(f"\n{model.description}: mean KL to PEFT {adapted:.2g}, and {plain:.2g} without it")
        assert adapted <= bound < plain / 10
