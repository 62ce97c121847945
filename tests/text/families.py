"""Templates that lay out tools and thought as each family's do, and what such a model writes."""

from dataclasses import dataclass

LLAMA = """\
{{ bos_token }}{% if tools is not none %}
<|start_header_id|>system<|end_header_id|>

Answer with {"name": ..., "parameters": ...} to use one of these.
{% for tool in tools %}{{ tool | tojson(indent=4) }}{% endfor %}<|eot_id|>{% endif %}
{% for turn in messages %}
<|start_header_id|>{{ 'ipython' if turn.role == 'tool' else turn.role }}<|end_header_id|>

{% if 'tool_calls' in turn %}
{% if turn.tool_calls[1:] %}{{ raise_exception('one call at a time') }}{% endif %}
{% set call = turn.tool_calls[0].function %}
{"name": "{{ call.name }}", "parameters": {{ call.arguments | tojson }}}
{%- else %}{{ turn.content | trim }}{% endif %}<|eot_id|>{% endfor %}
{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>

{% endif %}"""

_NINE = (
    "{% macro nine(id) %}{% if id | length != 9 or not id.isalnum() %}"
    "{{ raise_exception('an id is nine letters or digits') }}{% endif %}{{ id }}{% endmacro %}"
    "{{ bos_token }}"
    "{% if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}[/AVAILABLE_TOOLS]{% endif %}"
)
MISTRAL_NEMO = _NINE + (
    "{% for turn in messages if turn.role != 'system' %}{% if turn.role == 'user' %}[INST]"
    "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }} {% endif %}"
    "{{ turn.content }}[/INST]{% elif turn.role == 'tool' %}"
    '[TOOL_RESULTS]{"content": {{ turn.content }}, "call_id": "{{ nine(turn.tool_call_id) }}"}'
    "[/TOOL_RESULTS]{% elif turn.tool_calls %}[TOOL_CALLS][{% for call in turn.tool_calls %}"
    '{{ (call.function | tojson)[:-1] }}, "id": "{{ nine(call.id) }}"}'
    "{{ '' if loop.last else ', ' }}{% endfor %}]{{ eos_token }}"
    "{% else %}{{ turn.content + eos_token }}{% endif %}{% endfor %}"
)
MISTRAL_SMALL = _NINE + (
    "{% for turn in messages %}{% if turn.role == 'tool' %}"
    "[TOOL_RESULTS]{{ nine(turn.tool_call_id) }}[TOOL_CONTENT]{{ turn.content }}[/TOOL_RESULTS]"
    "{% elif turn.role == 'assistant' %}{{ turn.content }}{% for call in turn.tool_calls %}"
    "[TOOL_CALLS]{{ call.function.name }}[CALL_ID]{{ nine(call.id) }}"
    "[ARGS]{{ call.function.arguments | tojson }}{% endfor %}{{ eos_token }}"
    "{% else %}[INST]{{ turn.content }}[/INST]{% endif %}{% endfor %}"
)

_TAGGED_TOOLS = """\
{% if tools %}<|im_start|>system
<tools>{{ tools | tojson }}</tools> Put each call between <tool_call></tool_call> tags.<|im_end|>
{% endif %}
"""
_QWEN = (
    _TAGGED_TOOLS
    + """\
{% for turn in messages %}
<|im_start|>{{ 'user' if turn.role == 'tool' else turn.role }}
THOUGHT{% if turn.role == 'tool' %}<tool_response>
{{ turn.content }}
</tool_response>{% else %}{{ turn.content }}{% endif %}
{% for call in turn.tool_calls %}{{ '' if loop.first and not turn.content else '\\n' }}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
SWITCH{% endif %}"""
)
_EMPTY_THOUGHT = "{{ '<think>\\n\\n</think>\\n\\n' if enable_thinking is false }}"
QWEN_2 = _QWEN.replace("THOUGHT", "").replace("SWITCH", "")
QWEN_3 = _QWEN.replace("SWITCH", _EMPTY_THOUGHT).replace(
    "THOUGHT",
    "{% if turn.reasoning_content or (loop.last and turn.role == 'assistant') %}"
    "<think>\n{{ turn.reasoning_content }}\n</think>\n\n{% endif %}",
)
ALWAYS_THINKS = _QWEN.replace("THOUGHT", "").replace("SWITCH", "<think>\n")

SMOL_3 = (
    _TAGGED_TOOLS
    + "{% for turn in messages %}<|im_start|>{{ 'user' if turn.role == 'tool' else turn.role }}\n"
    "{{ turn.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n" + _EMPTY_THOUGHT + "{% endif %}"
)

GRANITE = (
    "{% if tools %}<|start_of_role|>tools<|end_of_role|>Use <|tool_call|> and a JSON list."
    "{{ tools | tojson(indent=4) }}{{ eos_token }}\n{% endif %}"
    "{% if thinking %}Think inside <think></think>.{% endif %}"
    "{% for document in documents or [] %}{{ document.text }}{% endfor %}"
    "{% for turn in messages %}<|start_of_role|>{{ turn.role }}<|end_of_role|>"
    "{{ turn.content + eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}<|start_of_role|>assistant<|end_of_role|>{% endif %}"
)

PHI = (
    "{% for turn in messages %}<|{{ turn.role }}|>{{ turn.content }}"
    "{% if turn.role == 'system' and turn.tools %}<|tool|>{{ turn.tools }}<|/tool|>{% endif %}"
    "<|end|>{% endfor %}{{ '<|assistant|>' if add_generation_prompt else eos_token }}"
)

GEMMA = (
    "{{ bos_token }}{% for turn in messages %}"
    "{% if turn.role != loop.cycle('user', 'assistant') %}"
    "{{ raise_exception('the user and the model take turns') }}{% endif %}"
    "<start_of_turn>{{ loop.cycle('user', 'model') }}\n{{ turn.content | trim }}<end_of_turn>\n"
    "{% endfor %}{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)


@dataclass(frozen=True)
class Family:
    template: str
    control_tokens: str
    end: str
    calls: str
    """Its calls to `weather` and, if it can make two at once, to `time`."""
    tokenizer: str = "llama"


WEATHER = '{"city": "Zürich \\"}"}'
TIME = "{}"
_FIRST = f'{{"name": "weather", "arguments": {WEATHER}}}'
_SECOND = f'{{"name": "time", "arguments": {TIME}}}'
_TAGGED = f"<tool_call>\n{_FIRST}\n</tool_call>\n<tool_call>\n{_SECOND}\n</tool_call>"
_LISTED = f"[{_FIRST}, {_SECOND}]"
_CALL_TAGS = "<tool_call> </tool_call>"
_ALL_TAGS = f"{_CALL_TAGS} <tool_response> </tool_response> <think> </think>"
_MISTRAL_TOKENS = "[INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_CALLS] [TOOL_RESULTS]"

FAMILIES = {
    "llama-3": Family(
        LLAMA,
        "<|start_header_id|> <|end_header_id|> <|python_tag|>",
        "<|eot_id|>",
        _FIRST.replace("arguments", "parameters"),
    ),
    "mistral-nemo": Family(MISTRAL_NEMO, _MISTRAL_TOKENS, "</s>", f"[TOOL_CALLS]{_LISTED}"),
    "mistral-small": Family(
        MISTRAL_SMALL,
        f"{_MISTRAL_TOKENS} [ARGS] [CALL_ID] [TOOL_CONTENT]",
        "</s>",
        f"[TOOL_CALLS]weather[ARGS]{WEATHER}[TOOL_CALLS]time[ARGS]{TIME}",
    ),
    "qwen-2.5": Family(QWEN_2, _CALL_TAGS, "<|im_end|>", _TAGGED),
    "qwen-3": Family(QWEN_3, _ALL_TAGS, "<|im_end|>", _TAGGED),
    "qwq": Family(ALWAYS_THINKS, _ALL_TAGS, "<|im_end|>", _TAGGED),
    "smollm-3": Family(SMOL_3, _ALL_TAGS, "<|im_end|>", _TAGGED),
    "granite-3": Family(
        GRANITE,
        "<|start_of_role|> <|end_of_role|> <|tool_call|>",
        "<|end_of_text|>",
        f"<|tool_call|>{_LISTED}",
    ),
    "phi-4": Family(
        PHI,
        "<|system|> <|user|> <|assistant|> <|tool|> <|/tool|> <|tool_call|> <|/tool_call|> "
        "<|tool_response|>",
        "<|end|>",
        f"<|tool_call|>{_LISTED}<|/tool_call|>",
    ),
    "gemma-3": Family(GEMMA, "<start_of_turn>", "<end_of_turn>", _TAGGED, "llama-sentencepiece"),
}
