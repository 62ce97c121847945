"""`/infer` and `/embed`, which a stock Spin calls."""

from wasmllm.api.caller import Caller
from wasmllm.calls import adrain
from wasmllm.inference import EmbedRequest, GenerateRequest, Text
from wasmllm.wire.spin import Counts, Embed, Embedded, Infer, Inferred, Parameters, PromptCount


async def infer(caller: Caller) -> Inferred:
    asked = await caller.parse(Infer)
    options = (asked.options or Parameters()).options()
    model, prompt = caller.granted(asked.model), Text(asked.prompt)
    request = GenerateRequest(
        model=model, tenant=caller.tenant.name, prompt=prompt, options=options
    )
    [call] = await caller.submit([request])
    text = (await adrain(call, caller.deadline)).text
    return Inferred(text, Counts(call.usage.prompt_tokens, call.usage.generated_tokens))


async def embed(caller: Caller) -> Embedded:
    asked = await caller.parse(Embed)
    model = caller.granted(asked.model)
    request = EmbedRequest(model=model, tenant=caller.tenant.name, texts=asked.input)
    result = await caller.ask(request)
    return Embedded(result.unit_vectors().tolist(), PromptCount(result.usage.prompt_tokens))
