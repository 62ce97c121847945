"""What both guests ask of the models. It may use only what the first release's SDK has."""

from wasmllm_sdk import llm
from wasmllm_sdk._bindings.imports import spin_llm, spin_llm_unversioned

PROMPT = "Once upon a time"


def ask():
    """`exact` is the same in every version. `close` may move with the kernels' rounding."""
    completion = llm.infer("tiny", PROMPT, max_tokens=6, temperature=0)
    pieces = list(llm.stream("tiny", PROMPT, max_tokens=6, temperature=0))
    with llm.Context("tiny", PROMPT) as context:
        (scores,) = context.score_tokens([" there was"])
    exact = {
        "granted": llm.models(),
        "tokens": llm.tokenize("tiny", [llm.user("Héllo")]),
        "prompt tokens": completion.usage.prompt_token_count,
        "generates": bool(completion.text) and "".join(pieces) == completion.text,
        "constrained": llm.chat("tiny", "Well?", choices=["oui, très"]).text,
    }
    close = {"scores": scores, "vector": llm.generate_embeddings("bert", PROMPT).embeddings[0]}
    try:
        llm.infer("other", PROMPT)
    except llm.LlmError as error:
        exact["refusal"] = type(error).__name__
    for name, spin in (("spin", spin_llm), ("unversioned spin", spin_llm_unversioned)):
        result = spin.infer("tiny", PROMPT, spin.InferencingParams(6, 1.0, 64, 0.0, 40, 0.9))
        exact[f"{name} agrees"] = result.text == completion.text
        exact[f"{name} prompt tokens"] = result.usage.prompt_token_count
        close[f"{name} vector"] = spin.generate_embeddings("bert", [PROMPT]).embeddings[0]
    return {"exact": exact, "close": close}
