"""The formats of tool calls and of reasoning. One row gives a format's grammar, its parser and its examples.

`formats.py` explains the fields and the patterns. A row's first name is ours, and the others are vLLM's. Where rows
share a name, the chat template decides among them. A new name also goes into `quantmesh_protos/parser_names.py`.
"""

from dataclasses import replace

from quantmesh_gateway.text.replies.formats import CallFormat, ParameterFormat, ReasoningFormat


def _json_head(name: str = "name", arguments: str = "arguments", before: str = "") -> str:
    """Gives the head of a call that is a JSON object."""
    return f'{{~{before}"{name}"~:~ "$name"~,~ "{arguments}"~:~ '


def _json_list(names: tuple[str, ...], marker: str, end_tag: str = "", head: str = "") -> CallFormat:
    """Makes the format of a JSON list of calls."""
    closing = f"~]~{end_tag}" if end_tag else "~]"
    return CallFormat(
        names, marker, head or f"~{_json_head()}", tail="~}", separator="~,", opening="~[", closing=closing
    )


def _xml_invoke(
    names: tuple[str, ...], block: str, prefix: str = "", attribute: str = "", types: tuple[str, ...] = ()
) -> CallFormat:
    """Makes the format of a block of XML elements named invoke, whose children are named parameter."""
    return CallFormat(
        names,
        marker=f"<{block}>",
        head=f'~\n<{prefix}invoke name="$name">',
        tail=f"~\n</{prefix}invoke>",
        separator="~",
        closing=f"~\n</{block}>",
        parameters=ParameterFormat(
            f'~\n<{prefix}parameter name="$key"{attribute}>', f"</{prefix}parameter>", types=types
        ),
    )


def _key_value_tags(prefix: str = "", suffix: str = "") -> ParameterFormat:
    key = f"{prefix}arg_key{suffix}>"
    value = f"{prefix}arg_value{suffix}>"
    return ParameterFormat(f"~<{key}$key</{key}~<{value}", f"</{value}")


def _deepseek_tag(*words: str) -> str:
    return _BAR.join(("<", "\N{LOWER ONE EIGHTH BLOCK}".join(("tool", *words)), ">"))


def _deepseek_calls(name: str, head: str, tail: str = "") -> CallFormat:
    return CallFormat(
        (name,),
        marker=_deepseek_tag("calls", "begin"),
        head=f"~{_deepseek_tag('call', 'begin')}{head}",
        tail=f"{tail}~{_deepseek_tag('call', 'end')}",
        separator="~",
        closing=f"~{_deepseek_tag('calls', 'end')}",
    )


_BAR = "\N{FULLWIDTH VERTICAL LINE}"
_DSML = f"{_BAR}DSML{_BAR}"
_PYTHON = ParameterFormat("~$key=", separator=",~ ", values="python")
_HARMONY_TYPES = ("$syntax", "~ <|constrain|>~json")
_MINIMAX = "]<]minimax[>["
_GIGACHAT_END = "<|message_sep|>\n\n"
_GLIMMER = _xml_invoke(("muse_glimmer",), "atem:function_calls", "atem:")
_PHI = _json_list(("phi4_mini_json",), "<|tool_call|>", "<|/tool_call|>")

HERMES = CallFormat(
    ("hermes", "granite4", "mimo"),
    marker="<tool_call>",
    head=f"~\n{_json_head()}",
    tail="~}~\n</tool_call>",
    separator="~\n<tool_call>",
    hints=("<tool_call>", '"arguments"'),
)
CALL_FORMATS = (
    HERMES,
    CallFormat(
        ("qwen3_coder", "qwen3_xml", "step3p5"),
        marker="<tool_call>",
        head="~\n<function=$name>",
        tail="~\n</function>~\n</tool_call>",
        separator="~\n<tool_call>",
        parameters=ParameterFormat("~\n<parameter=$key>", "</parameter>", padding="\n"),
        ends_thought=True,
    ),
    CallFormat(
        ("seed_oss",),
        marker="<seed:tool_call>",
        head="~\n<function=$name>",
        tail="~\n</function>~\n</seed:tool_call>",
        separator="~\n<seed:tool_call>",
        parameters=ParameterFormat("~\n<parameter=$key>", "</parameter>", reprs=True),
    ),
    CallFormat(
        ("glm47", "glm45"), "<tool_call>", "$name", "~</tool_call>", "~<tool_call>", parameters=_key_value_tags()
    ),
    CallFormat(
        ("k2_horizon",),
        marker="<ifm|tool_calls>",
        head="~\n<ifm|tool_call>$name",
        tail="~\n</ifm|tool_call>",
        separator="~",
        closing="~\n</ifm|tool_calls>",
        parameters=_key_value_tags("ifm|"),
    ),
    CallFormat(
        ("hy_v3",),
        marker="<tool_calls:opensource>",
        head="~\n<tool_call:opensource>$name<tool_sep:opensource>",
        tail="~\n</tool_call:opensource>",
        separator="~",
        closing="~\n</tool_calls:opensource>",
        parameters=_key_value_tags(suffix=":opensource"),
    ),
    CallFormat(
        ("minicpm5",),
        marker='<function name="',  # Text may hold less than this, as in #include <functional>.
        head='$name">',
        tail="~</function>",
        separator='~\n<function name="',
        parameters=ParameterFormat('~<param name="$key">', "</param>", reprs=True, cdata=True),
    ),
    _xml_invoke(("minimax_m2",), "minimax:tool_call"),
    CallFormat(
        ("minimax_m3",),
        marker=f"{_MINIMAX}<tool_call>",
        head=f'~\n{_MINIMAX}<invoke name="$name">',
        tail=f"{_MINIMAX}</invoke>",
        separator="~",
        closing=f"~\n{_MINIMAX}</tool_call>",
        parameters=ParameterFormat(f"{_MINIMAX}<$key>", values="elements", prefix=_MINIMAX),
    ),
    _xml_invoke(("deepseek_v32",), f"{_DSML}function_calls", _DSML, ' string="$type"', ("true", "false")),
    _xml_invoke(("deepseek_v4",), f"{_DSML}tool_calls", _DSML, ' string="$type"', ("true", "false")),
    replace(
        _GLIMMER,
        marker="",
        head=f" to=$name<|message|>{_GLIMMER.marker}{_GLIMMER.head}",
        tail=f"{_GLIMMER.tail}{_GLIMMER.closing}",
        separator="<|eom|><|start|>assistant",
        closing="",
    ),
    CallFormat(
        ("kimi_k3",),
        marker="<|open|>tools<|sep|>",
        head='<|open|>call tool="$name" index="$n"<|sep|>',
        tail="<|close|>call<|sep|>",
        separator="~",
        closing="<|close|>tools<|sep|>",
        parameters=ParameterFormat(
            '<|open|>argument key="$key" type="$type"<|sep|>',
            "<|close|>argument<|sep|>",
            types=("string", "object", "array", "number", "boolean", "null"),
        ),
    ),
    CallFormat(
        ("gemma4",),
        marker="<|tool_call>",
        head="call:$name{",
        tail="~}<tool_call|>",
        separator="~<|tool_call>",
        parameters=ParameterFormat("~$key:", separator=",", values="gemma"),
        ends_thought=True,
    ),
    CallFormat(
        ("lfm2",),
        marker="<|tool_call_start|>",
        opening="~[",
        head="~$name(",
        tail=")",
        separator=",",
        closing="~]<|tool_call_end|>",
        parameters=_PYTHON,
        hints=("<|tool_call_start|>", "<|tool_call_end|>"),
    ),
    CallFormat(
        ("pythonic", "llama4_pythonic"),
        marker="<|python_start|>",
        opening="~[",
        head="~$name(",
        tail=")",
        separator=",",
        closing="~]",
        parameters=_PYTHON,
        marker_optional=True,
    ),
    CallFormat(
        ("llama3_json", "llama4_json"),
        marker="<|python_tag|>",
        head=tuple(
            f"~{_json_head(arguments=key, before=before)}"
            for before in ("", '"type":~ "function",~ ')
            for key in ("parameters", "arguments")
        ),
        tail="~}",
        separator=(";", ",", "\n"),
        marker_optional=True,
    ),
    replace(_json_list(("mistral",), "[TOOL_CALLS]"), tail=("~}", ',~ "id":~ "$id"~}'), short_ids=True),
    CallFormat(("mistral",), "[TOOL_CALLS]", "$name[ARGS]", separator="[TOOL_CALLS]", short_ids=True),
    CallFormat(("mistral",), "[TOOL_CALLS]", "$name[CALL_ID]$id[ARGS]", separator="[TOOL_CALLS]", short_ids=True),
    CallFormat(
        ("openai",),
        marker="",
        head=tuple(
            f"{start}{kind}<|message|>"
            for start in ("<|channel|>$channel to=functions.$name", " to=functions.$name<|channel|>$channel")
            for kind in _HARMONY_TYPES
        ),
        separator="<|end|><|start|>assistant",
    ),
    _deepseek_calls("deepseek_v3", f"function{_deepseek_tag('sep')}$name\n```json~\n", "~\n```"),
    _deepseek_calls("deepseek_v31", f"$name{_deepseek_tag('sep')}"),
    CallFormat(
        ("kimi_k2",),
        marker="<|tool_calls_section_begin|>",
        head="~<|tool_call_begin|>~functions.$name:$n~<|tool_call_argument_begin|>~",
        tail="~<|tool_call_end|>",
        separator="~",
        closing="~<|tool_calls_section_end|>",
    ),
    replace(_PHI, hints=("<|tool|>", "<|/tool_call|>")),
    CallFormat(("phi4_mini_json", "firefunction"), "functools[", f"~{_json_head()}", "~}", "~,", closing="~]"),
    replace(_json_list(("granite",), "<|tool_call|>"), hints=("<|tool_call|>", "JSON list")),
    _json_list(("nemotron_json",), "<TOOLCALL>", "</TOOLCALL>"),
    _json_list(("jamba", "apriel"), "<tool_calls>", "</tool_calls>"),
    _json_list(("apertus",), "<|tools_prefix|>", "<|tools_suffix|>", '~{~"$name"~:~ '),
    _json_list(
        ("cohere_command3", "cohere_command4"),
        "<|START_ACTION|>",
        "<|END_ACTION|>",
        "~" + _json_head("tool_name", "parameters", '"tool_call_id"~:~ "$id"~,~ '),
    ),
    _json_list(("command_r",), "Action:\n```json", "```", f"~{_json_head('tool_name', 'parameters')}"),
    CallFormat(("minimax",), "<tool_calls>", f"~\n{_json_head()}", "~}", "~", closing="~\n</tool_calls>"),
    CallFormat(("functionary",), "<function=", "$name>", "~</function>", "~<function="),
    CallFormat(("gigachat3",), "<|function_call|>", f"~{_json_head()}", "~}"),
    CallFormat(
        ("gigachat3",),
        marker=_GIGACHAT_END,
        head=f"function call<|role_sep|>\n{_json_head()}",
        tail=("~}", f"~}}{_GIGACHAT_END}"),
        common_marker=True,
    ),
    CallFormat(  # The prompt ends with the first marker.
        ("functionary",),
        marker=">>>",
        head="$name\n",
        separator="~>>>",
        marker_optional=True,
        common_marker=True,
        text_opening="all\n",
    ),
    CallFormat(
        ("solar_open",),
        marker="<|tool_calls|>",
        head="<|tool_call:begin|>$id<|tool_call:name|>$name<|tool_call:args|>",
        tail="<|tool_call:end|>",
        separator="~",
    ),
    CallFormat(
        ("inkling",),
        marker="",
        head=f"$name<|content_invoke_tool_json|>{_json_head(arguments='args')}",
        tail="~}<|end_message|>",
        separator="<|message_model|>",
        sorts_keys=True,
    ),
)

REASONING_FORMATS = (
    ReasoningFormat(
        ("openai_gptoss",),
        opening="<|channel|>analysis<|message|>",
        closing="<|end|>",
        answer_opening=tuple(
            f"<|channel|>{name}<|message|>" for name in ("final", "commentary", "final~ <|constrain|>~json")
        ),
        answer_closing="<|end|>",
        channel_separator="<|start|>assistant",
        efforts=("low", "medium", "high"),
    ),
    ReasoningFormat(
        ("muse_glimmer",), " to=self<|message|>", "<|eom|>", " to=user<|message|>", "<|eom|>", "<|start|>assistant"
    ),
    ReasoningFormat(("solar_open",), "<|think|>", "<|end|>", "<|content|>", "<|end|>", "<|begin|>assistant"),
    ReasoningFormat(
        ("inkling",),
        "<|content_thinking|>",
        "<|end_message|>",
        "<|content_text|>",
        "<|end_message|>",
        "<|message_model|>",
    ),
    ReasoningFormat(
        ("kimi_k3",),
        opening="<|open|>think<|sep|>",
        closing="<|close|>think<|sep|>",
        answer_opening="<|open|>response<|sep|>",
        answer_closing="<|close|>response<|sep|>",
        channel_separator="<|close|>message<|sep|>",
    ),
    *(
        ReasoningFormat((name,), "<|START_THINKING|>", "<|END_THINKING|>", f"<|START_{tag}|>", f"<|END_{tag}|>")
        for name, tag in (("cohere_command3", "RESPONSE"), ("cohere_command4", "TEXT"))
    ),
    ReasoningFormat(("gemma4",), "<|channel>thought", "<channel|>", recurs=True),
    ReasoningFormat(("mistral",), "[THINK]", "[/THINK]"),
    ReasoningFormat(("seed_oss",), "<seed:think>", "</seed:think>"),
    ReasoningFormat(("minimax_m3",), "<mm:think>", "</mm:think>"),
    ReasoningFormat(("k2_horizon",), "<ifm|think>", "</ifm|think>"),
    ReasoningFormat(("hy_v3",), "<think:opensource>", "</think:opensource>"),
    ReasoningFormat(("apriel",), "Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]"),
    ReasoningFormat(
        (
            *("think", "qwen3", "deepseek_r1", "deepseek_v3", "deepseek_v4", "glm45", "glm47", "kimi_k2", "lfm2"),
            *("mimo", "minimax_m2", "nemotron_v3", "olmo3", "step3", "step3p5"),
        ),
        opening="<think>",
        closing="</think>",
    ),
)
