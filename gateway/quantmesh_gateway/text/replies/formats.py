"""How models write their thoughts and tool calls. One row gives a format's grammar, its parser and its examples.

A pattern is literal text, or a tuple of such texts to choose from, with these exceptions:

    ~                   optional whitespace; a space or a newline after it is what an example has there
    $name, $key, $type  the function's name, a parameter's, and the word for a value's type
    $id, $n             an id and a number that the model makes up
    $channel, $syntax   in Harmony, a channel that may have a recipient, and an optional word for the arguments' syntax

A row's first name is ours, and the others are vLLM's. Where rows share a name, the chat template decides among them.
"""

from dataclasses import dataclass, replace
from typing import Literal

Pattern = str | tuple[str, ...]


@dataclass(frozen=True)
class Parameters:
    """Arguments that are written one by one, and not as a JSON object."""

    opening: str
    closing: str = ""  # ends a raw value
    separator: str = ""
    # A raw string has no quotes, and other raw values are JSON. As elements, lists and objects are nested XML.
    values: Literal["raw", "gemma", "python", "elements"] = "raw"
    prefix: str = ""  # before each tag of an element
    padding: str = ""  # on both sides of a raw value
    types: tuple[str, ...] = ()  # for $type: the word for a string, and then those for the rest
    reprs: bool = False  # a raw list or object may be in Python's syntax
    cdata: bool = False  # a raw string may be in a CDATA section


@dataclass(frozen=True)
class CallFormat:
    """calls = marker opening call (separator call)* closing, and call = head ARGUMENTS tail."""

    names: tuple[str, ...]
    marker: str  # ends the text before the calls
    head: Pattern
    tail: Pattern = ""
    separator: Pattern = ""  # without one, a reply has one call
    opening: str = ""
    closing: str = ""
    parameters: Parameters | None = None
    marker_optional: bool = False  # a reply may also begin with a head
    common_marker: bool = False  # text may hold the marker, so only a head after it makes a call
    text_opening: str = ""  # comes before any text
    # The marker may come in place of a thought's closing. Otherwise, calls in a thought count only if nothing follows.
    ends_thought: bool = False
    sorts_keys: bool = False  # of its JSON objects
    short_ids: bool = False  # the templates insist on nine letters and digits
    signs: tuple[str, ...] = ()  # for a template that writes no calls: its prompt and vocabulary have all of these


@dataclass(frozen=True)
class ThoughtFormat:
    """reply = (opening THOUGHT closing)? ANSWER? CALLS?. In some formats the answer has tags too, as a channel."""

    names: tuple[str, ...]
    opening: str
    closing: str
    answer_opening: Pattern = ""
    answer_closing: Pattern = ""
    joint: str = ""  # may stand between any two channels
    efforts: tuple[str, ...] = ()  # the only ones that the model knows, where its template passes any on
    recurs: bool = False  # a thought, or its closing alone, may also come in the middle of the answer


def _object(name: str = "name", arguments: str = "arguments", before: str = "") -> str:
    """The start of a call that is a JSON object."""
    return f'{{~{before}"{name}"~:~ "$name"~,~ "{arguments}"~:~ '


def _listed(names: tuple[str, ...], marker: str, closer: str = "", head: str = "") -> CallFormat:
    """A JSON list of calls."""
    return CallFormat(
        names, marker, head or f"~{_object()}", "~}", "~,", opening="~[", closing=f"~]~{closer}" if closer else "~]"
    )


def _invoked(
    names: tuple[str, ...], block: str, prefix: str = "", attribute: str = "", types: tuple[str, ...] = ()
) -> CallFormat:
    """A block of XML elements named invoke, whose children are named parameter."""
    return CallFormat(
        names,
        marker=f"<{block}>",
        head=f'~\n<{prefix}invoke name="$name">',
        tail=f"~\n</{prefix}invoke>",
        separator="~",
        closing=f"~\n</{block}>",
        parameters=Parameters(f'~\n<{prefix}parameter name="$key"{attribute}>', f"</{prefix}parameter>", types=types),
    )


def _keyed(prefix: str = "", suffix: str = "") -> Parameters:
    key, value = f"{prefix}arg_key{suffix}>", f"{prefix}arg_value{suffix}>"
    return Parameters(f"~<{key}$key</{key}~<{value}", f"</{value}")


def _deepseek(*words: str) -> str:
    return _BAR.join(("<", "\N{LOWER ONE EIGHTH BLOCK}".join(("tool", *words)), ">"))


def _deepseek_calls(name: str, head: str, tail: str = "") -> CallFormat:
    head, tail = f"~{_deepseek('call', 'begin')}{head}", f"{tail}~{_deepseek('call', 'end')}"
    return CallFormat((name,), _deepseek("calls", "begin"), head, tail, "~", closing=f"~{_deepseek('calls', 'end')}")


_BAR = "\N{FULLWIDTH VERTICAL LINE}"
_DSML = f"{_BAR}DSML{_BAR}"
_PYTHON = Parameters("~$key=", separator=",~ ", values="python")
_HARMONY_TYPES = ("$syntax", "~ <|constrain|>~json")
_MINIMAX = "]<]minimax[>["
_GIGACHAT_END = "<|message_sep|>\n\n"
_GLIMMER = _invoked(("muse_glimmer",), "atem:function_calls", "atem:")
_PHI = _listed(("phi4_mini_json",), "<|tool_call|>", "<|/tool_call|>")

HERMES = CallFormat(
    ("hermes", "granite4", "mimo"),
    marker="<tool_call>",
    head=f"~\n{_object()}",
    tail="~}~\n</tool_call>",
    separator="~\n<tool_call>",
    signs=("<tool_call>", '"arguments"'),
)
CALL_FORMATS = (
    HERMES,
    CallFormat(
        ("qwen3_coder", "qwen3_xml", "step3p5"),
        marker="<tool_call>",
        head="~\n<function=$name>",
        tail="~\n</function>~\n</tool_call>",
        separator="~\n<tool_call>",
        parameters=Parameters("~\n<parameter=$key>", "</parameter>", padding="\n"),
        ends_thought=True,
    ),
    CallFormat(
        ("seed_oss",),
        marker="<seed:tool_call>",
        head="~\n<function=$name>",
        tail="~\n</function>~\n</seed:tool_call>",
        separator="~\n<seed:tool_call>",
        parameters=Parameters("~\n<parameter=$key>", "</parameter>", reprs=True),
    ),
    CallFormat(("glm47", "glm45"), "<tool_call>", "$name", "~</tool_call>", "~<tool_call>", parameters=_keyed()),
    CallFormat(
        ("k2_horizon",),
        marker="<ifm|tool_calls>",
        head="~\n<ifm|tool_call>$name",
        tail="~\n</ifm|tool_call>",
        separator="~",
        closing="~\n</ifm|tool_calls>",
        parameters=_keyed("ifm|"),
    ),
    CallFormat(
        ("hy_v3",),
        marker="<tool_calls:opensource>",
        head="~\n<tool_call:opensource>$name<tool_sep:opensource>",
        tail="~\n</tool_call:opensource>",
        separator="~",
        closing="~\n</tool_calls:opensource>",
        parameters=_keyed(suffix=":opensource"),
    ),
    CallFormat(
        ("minicpm5",),
        marker='<function name="',  # Text may hold less than this, as in #include <functional>.
        head='$name">',
        tail="~</function>",
        separator='~\n<function name="',
        parameters=Parameters('~<param name="$key">', "</param>", reprs=True, cdata=True),
    ),
    _invoked(("minimax_m2",), "minimax:tool_call"),
    CallFormat(
        ("minimax_m3",),
        marker=f"{_MINIMAX}<tool_call>",
        head=f'~\n{_MINIMAX}<invoke name="$name">',
        tail=f"{_MINIMAX}</invoke>",
        separator="~",
        closing=f"~\n{_MINIMAX}</tool_call>",
        parameters=Parameters(f"{_MINIMAX}<$key>", values="elements", prefix=_MINIMAX),
    ),
    _invoked(("deepseek_v32",), f"{_DSML}function_calls", _DSML, ' string="$type"', ("true", "false")),
    _invoked(("deepseek_v4",), f"{_DSML}tool_calls", _DSML, ' string="$type"', ("true", "false")),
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
        parameters=Parameters(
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
        parameters=Parameters("~$key:", separator=",", values="gemma"),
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
        signs=("<|tool_call_start|>", "<|tool_call_end|>"),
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
            f"~{_object(arguments=key, before=before)}"
            for before in ("", '"type":~ "function",~ ')
            for key in ("parameters", "arguments")
        ),
        tail="~}",
        separator=(";", ",", "\n"),
        marker_optional=True,
    ),
    replace(_listed(("mistral",), "[TOOL_CALLS]"), tail=("~}", ',~ "id":~ "$id"~}'), short_ids=True),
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
    _deepseek_calls("deepseek_v3", f"function{_deepseek('sep')}$name\n```json~\n", "~\n```"),
    _deepseek_calls("deepseek_v31", f"$name{_deepseek('sep')}"),
    CallFormat(
        ("kimi_k2",),
        marker="<|tool_calls_section_begin|>",
        head="~<|tool_call_begin|>~functions.$name:$n~<|tool_call_argument_begin|>~",
        tail="~<|tool_call_end|>",
        separator="~",
        closing="~<|tool_calls_section_end|>",
    ),
    replace(_PHI, signs=("<|tool|>", "<|/tool_call|>")),
    CallFormat(("phi4_mini_json", "firefunction"), "functools[", f"~{_object()}", "~}", "~,", closing="~]"),
    replace(_listed(("granite",), "<|tool_call|>"), signs=("<|tool_call|>", "JSON list")),
    _listed(("nemotron_json",), "<TOOLCALL>", "</TOOLCALL>"),
    _listed(("jamba", "apriel"), "<tool_calls>", "</tool_calls>"),
    _listed(("apertus",), "<|tools_prefix|>", "<|tools_suffix|>", '~{~"$name"~:~ '),
    _listed(
        ("cohere_command3", "cohere_command4"),
        "<|START_ACTION|>",
        "<|END_ACTION|>",
        "~" + _object("tool_name", "parameters", '"tool_call_id"~:~ "$id"~,~ '),
    ),
    _listed(("command_r",), "Action:\n```json", "```", f"~{_object('tool_name', 'parameters')}"),
    CallFormat(("minimax",), "<tool_calls>", f"~\n{_object()}", "~}", "~", closing="~\n</tool_calls>"),
    CallFormat(("functionary",), "<function=", "$name>", "~</function>", "~<function="),
    CallFormat(("gigachat3",), "<|function_call|>", f"~{_object()}", "~}"),
    CallFormat(
        ("gigachat3",),
        marker=_GIGACHAT_END,
        head=f"function call<|role_sep|>\n{_object()}",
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
        head=f"$name<|content_invoke_tool_json|>{_object(arguments='args')}",
        tail="~}<|end_message|>",
        separator="<|message_model|>",
        sorts_keys=True,
    ),
)

THOUGHT_FORMATS = (
    ThoughtFormat(
        ("openai_gptoss",),
        opening="<|channel|>analysis<|message|>",
        closing="<|end|>",
        answer_opening=tuple(
            f"<|channel|>{name}<|message|>" for name in ("final", "commentary", "final~ <|constrain|>~json")
        ),
        answer_closing="<|end|>",
        joint="<|start|>assistant",
        efforts=("low", "medium", "high"),
    ),
    ThoughtFormat(
        ("muse_glimmer",), " to=self<|message|>", "<|eom|>", " to=user<|message|>", "<|eom|>", "<|start|>assistant"
    ),
    ThoughtFormat(("solar_open",), "<|think|>", "<|end|>", "<|content|>", "<|end|>", "<|begin|>assistant"),
    ThoughtFormat(
        ("inkling",),
        "<|content_thinking|>",
        "<|end_message|>",
        "<|content_text|>",
        "<|end_message|>",
        "<|message_model|>",
    ),
    ThoughtFormat(
        ("kimi_k3",),
        opening="<|open|>think<|sep|>",
        closing="<|close|>think<|sep|>",
        answer_opening="<|open|>response<|sep|>",
        answer_closing="<|close|>response<|sep|>",
        joint="<|close|>message<|sep|>",
    ),
    *(
        ThoughtFormat((name,), "<|START_THINKING|>", "<|END_THINKING|>", f"<|START_{tag}|>", f"<|END_{tag}|>")
        for name, tag in (("cohere_command3", "RESPONSE"), ("cohere_command4", "TEXT"))
    ),
    ThoughtFormat(("gemma4",), "<|channel>thought", "<channel|>", recurs=True),
    ThoughtFormat(("mistral",), "[THINK]", "[/THINK]"),
    ThoughtFormat(("seed_oss",), "<seed:think>", "</seed:think>"),
    ThoughtFormat(("minimax_m3",), "<mm:think>", "</mm:think>"),
    ThoughtFormat(("k2_horizon",), "<ifm|think>", "</ifm|think>"),
    ThoughtFormat(("hy_v3",), "<think:opensource>", "</think:opensource>"),
    ThoughtFormat(("apriel",), "Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]"),
    ThoughtFormat(
        (
            *("think", "qwen3", "deepseek_r1", "deepseek_v3", "deepseek_v4", "glm45", "glm47", "kimi_k2", "lfm2"),
            *("mimo", "minimax_m2", "nemotron_v3", "olmo3", "step3", "step3p5"),
        ),
        opening="<think>",
        closing="</think>",
    ),
)
