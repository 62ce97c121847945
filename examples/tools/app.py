"""Let the model call a function, and answer from its result."""

from typing import Literal

from wasmllm_sdk import command, llm

MODEL = "llama2-chat"


def temperature(city: Literal["Lisbon", "Oslo", "Cairo"]) -> str:
    """The temperature in a city right now."""
    degrees = {"Oslo": 4, "Lisbon": 17, "Cairo": 29}[city]
    return f"It is {degrees} degrees Celsius in {city}."


@command
def main() -> None:
    tools = [temperature]
    messages = [llm.user("How warm is it in Lisbon?")]
    # A larger model can be left to decide for itself, with the default of "auto".
    reply = llm.chat(MODEL, messages, tools=tools, tool_choice="required", temperature=0)
    messages.append(reply.message)
    for call in reply.tool_calls:
        print(f"{call.name}({call.arguments})")
        messages.append(llm.call_tool(call, tools))
    print(llm.chat(MODEL, messages, max_tokens=40, temperature=0).text)
