"""Spin's interface, in both its versions, as a real guest sees it."""

import math

import numpy as np
import pytest

from tests.support.scripts import failure
from wasmllm_sdk import llm
from wasmllm_sdk._bindings.imports import spin_llm, spin_llm_unversioned


@pytest.mark.parametrize("versioned", [True, False])
def test_infer_gives_the_completion_alone_and_true_counts(host, versioned):
    def script(versioned):
        spin = spin_llm if versioned else spin_llm_unversioned
        # A penalty of 0 over 0 tokens is what Spin's own test guest sends.
        result = spin.infer("smol", "1, 2, 3,", spin.InferencingParams(6, 0.0, 0, 0.0, 0, 0.0))
        return result, llm.count_tokens("smol", "1, 2, 3,")

    result, count = host.run(script, versioned)
    assert result.text == " 4, 5,"
    assert (result.usage.prompt_token_count, result.usage.generated_token_count) == (count, 6)


def test_every_parameter_means_what_ours_does(host):
    def script():
        prompt, hot = "cat cat cat cat cat cat", {"max_tokens": 8, "temperature": 9}
        pairs = [
            ((8, 4.0, 2, 0.0, 0, 1.0), {"repeat_penalty": 4, "repeat_last_n": 2, "top_k": 1}),
            ((8, 1.0, 64, 9.0, 1, 1.0), {"top_k": 1}),
            ((8, 1.0, 64, 9.0, 0, 0.0), {"top_k": 1}),
        ]
        return [
            (
                spin_llm.infer("smol", prompt, spin_llm.InferencingParams(*theirs)).text,
                llm.infer("smol", prompt, **hot, **ours).text,
            )
            for theirs, ours in pairs
        ]

    theirs, ours = zip(*host.run(script), strict=True)
    assert theirs == ours
    assert theirs[0] != theirs[1]


def test_without_parameters_it_samples_at_most_100_tokens(host):
    def script():
        return [spin_llm.infer("tiny", "Once", None) for _ in range(8)]

    results = host.run(script)
    assert max(result.usage.generated_token_count for result in results) == 100
    assert len({result.text for result in results}) > 1


def test_errors_take_spins_three_forms(host, caplog):
    def script():
        nan = spin_llm.InferencingParams(1, 1.0, 0, math.nan, 0, 1.0)
        return {
            "denied": failure(spin_llm.infer, "smol", "hi", None),
            "denied embeddings": failure(spin_llm.generate_embeddings, "smol", ["hi"]),
            "absent": failure(spin_llm.infer, "absent", "hi", None),
            "nan": failure(spin_llm.infer, "tiny", "hi", nan),
            "broken": failure(spin_llm.infer, "broken", "hi", None),
            "encoder": failure(spin_llm.infer, "minilm", "hi", None),
        }

    errors = host.run(script, models=["tiny", "minilm", "absent", "broken"])
    forms = {name: type(error).__name__ for name, error in errors.items()}
    assert forms == {
        **dict.fromkeys(["denied", "denied embeddings", "absent", "nan"], "Error_InvalidInput"),
        "broken": "Error_RuntimeError",
        "encoder": "Error_ModelNotSupported",
    }
    assert "ai_models" in errors["denied"].value
    assert "`minilm`" in caplog.text


def test_embeddings_are_ours_and_a_cut_text_is_logged(host, caplog):
    def script():
        texts = ["one", "two " * 1000]
        theirs = [spin_llm.generate_embeddings("minilm", each) for each in (texts, texts, [])]
        return *theirs, llm.generate_embeddings("minilm", texts)

    theirs, _, empty, ours = host.run(script)
    np.testing.assert_allclose(theirs.embeddings, ours.embeddings, atol=1e-6)
    np.testing.assert_allclose(np.linalg.norm(theirs.embeddings, axis=1), 1, atol=1e-5)
    assert theirs.usage.prompt_token_count == 3 + 256
    assert (empty.embeddings, empty.usage.prompt_token_count) == ([], 0)
    assert caplog.text.count("1 of 2 texts were cut") == 1


def test_embeddings_have_length_1_even_from_a_model_that_does_not_normalise(host):
    def script():
        theirs = spin_llm.generate_embeddings("bare-encoder", ["one two"])
        return theirs.embeddings[0], llm.generate_embeddings("bare-encoder", "one two").embeddings[
            0
        ]

    theirs, raw = host.run(script)
    assert np.linalg.norm(raw) > 2
    np.testing.assert_allclose(theirs, raw / np.linalg.norm(raw), atol=1e-6)
