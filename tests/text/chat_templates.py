"""Templates in the styles that published models use, with the control tokens that each needs."""

from tests.support.tiny_tokenizers import CHATML, INSTRUCT

HEADERS = """\
{{- bos_token }}
{%- if tools is not none %}
    {{- '<|header|>system<|body|>\\n\\nFunctions:\\n' }}
    {%- for tool in tools %}{{ tool | tojson(indent=4) }}{{ '\\n' }}{% endfor %}
    {{- '<|im_end|>' }}
{%- endif %}
{%- for message in messages %}
    {{- '<|header|>' + message.role + '<|body|>\\n\\n' }}
    {%- if 'tool_calls' in message %}
        {%- set call = message.tool_calls[0].function %}
        {{- '{"name": "' + call.name + '", "parameters": ' + call.arguments | tojson + '}' }}
    {%- else %}
        {{- message.content | trim }}
    {%- endif %}
    {{- '<|im_end|>' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|header|>assistant<|body|>\\n\\n' }}{% endif %}
"""

TAGGED_CALLS = """\
{% if tools %}
<|im_start|>system
{% for tool in tools %}
{{ tool | tojson }}
{% endfor %}
<|im_end|>
{% endif %}
{% for message in messages %}
<|im_start|>{{ message.role }}
  {% if message.role == 'assistant' %}
    {% if loop.last %}<think></think>{% endif %}
    {% generation %}{{ message.content.split('</think>')[-1] }}{% endgeneration %}
    {% for call in message.tool_calls %}
<tool_call>
{{ call.function | tojson }}
</tool_call>{% endfor %}
  {% else %}
{{ message.content }}{% endif %}
<|im_end|>
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
{% endif %}
"""

LISTED_CALLS = (
    "{{ bos_token }}{% if tools %}[TOOLS] {{ tools | tojson }}[/TOOLS]{% endif %}"
    "{% set state = namespace(turns=0) %}"
    "{% for message in messages %}{% set state.turns = state.turns + 1 %}"
    "{% if message.role == 'tool' %}[RESULT] {{ message.tool_call_id }} {{ message.content }}"
    "{% continue %}{% endif %}"
    "{% if message.tool_calls %}[CALLS] [{% for call in message.tool_calls %}"
    '{{ (call.function | tojson)[:-1] }}, "id": "{{ call.id }}"}{% endfor %}]{{ eos_token }}'
    "{% elif message.role == 'assistant' %} {{ message.content }}{{ eos_token }}"
    "{% else %}[INST] {{ state.turns }}. {{ message.content }}[/INST]{% endif %}{% endfor %}"
)

# Roles and parameter names become tags, tools are printed as Python, and turns touch each other.
CARELESS = (
    "{% if tools %}{{ tools }}{% for tool in tools %}"
    "{% for key in tool.function.parameters.properties %}<{{ key }}>{% endfor %}"
    "{% endfor %}{% endif %}"
    "{% for message in messages %}{% if loop.first %}<|{{ message.role }}|>{% endif %}"
    "{{ message.content | trim }}"
    "{% for call in message.tool_calls %}{{ call.function | tojson(ensure_ascii=True) }}"
    "{% endfor %}{% endfor %} <|im_end|>"
)

NO_SYSTEM = (
    "{% for message in messages %}"
    "{% if (message.role == 'user') != (loop.index0 % 2 == 0) %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}"
    "<|im_start|>{{ message.content }}<|im_end|>{% endfor %}"
)

STYLES = {
    "chatml": ("llama", CHATML, []),
    "instruct": ("llama-sentencepiece", INSTRUCT, []),
    "instruct-legacy": ("llama-sentencepiece-legacy", INSTRUCT, []),
    "headers": ("llama", HEADERS, ["<|header|>", "<|body|>"]),
    "tagged-calls": ("llama", TAGGED_CALLS, ["<tool_call>", "</tool_call>", "<think>", "</think>"]),
    "listed-calls": ("llama-sentencepiece", LISTED_CALLS, ["[INST]", "[/INST]", "[CALLS]"]),
    "careless": ("llama", CARELESS, ["<|user|>", "<|system|>"]),
    "no-system": ("llama", NO_SYSTEM, []),
}
