"""The request fields of OpenAI, vLLM, llama-server and other servers that have no effect here: refused, or inert.

Those that are honoured are declared in `requests.py`, or read by `translations.py`. A field that no known server
defines is ignored, since clients add labels all the time, unless it looks like a misspelling of one that counts.
"""

import difflib
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from quantmesh_protos.errors import InvalidArgumentError, invalid


class Refusal(NamedTuple):
    """Why a field is refused. A neutral value asks for nothing, and passes as null does."""

    advice: str
    neutral: tuple[Any, ...] = ()


# Each unknown field is compared with every known name, so their number is bounded.
_MAX_UNKNOWN_FIELDS = 256
_MAX_NAME_LENGTH = 64
# This similarity catches one wrong letter in a long name, but takes no short name for another.
_MISSPELT_RATIO = 0.92
_LEAVE_OUT = "leave it out"
_CUT_OFF = "use temperature, top_p, top_k or min_p"
_PENALIZE = "use repetition_penalty, presence_penalty or frequency_penalty"
_LIMIT = "use max_tokens or stop"
_THINK_LESS = "use thinking_token_budget or reasoning_effort"
_TOKEN_IDS = "gRPC and the Python client return token ids"
_LLAMA_SERVER_DEFAULT_SAMPLERS = [
    "penalties",
    "dry",
    "top_n_sigma",
    "top_k",
    "typ_p",
    "top_p",
    "min_p",
    "xtc",
    "temperature",
]

REFUSED = {
    # These are OpenAI's.
    "audio": Refusal("only text is generated"),
    "function_call": Refusal("use tool_choice", ("none", "auto")),
    "functions": Refusal("use tools", ([],)),
    "modalities": Refusal("only text is generated", (["text"],)),
    "moderation": Refusal(_LEAVE_OUT),
    "verbosity": Refusal("ask for the length in a message", ("medium",)),
    "web_search_options": Refusal("offer a search function in tools"),
    # These are vLLM's.
    "allowed_token_ids": Refusal("use logit_bias, or structured_outputs with a choice"),
    "bad_words": Refusal("use logit_bias", ([],)),
    "chat_template": Refusal("start the server with --chat-template"),
    "documents": Refusal("give them in chat_template_kwargs", ([],)),
    "ec_transfer_params": Refusal(_LEAVE_OUT, ({},)),
    "guided_whitespace_pattern": Refusal(_LEAVE_OUT),
    "kv_transfer_params": Refusal(_LEAVE_OUT, ({},)),
    "length_penalty": Refusal("there is no beam search", (1,)),
    "logits_processors": Refusal("use logit_bias or structured_outputs", ([],)),
    "logprob_token_ids": Refusal("use logprobs", ([],)),
    "prompt_embeds": Refusal("give text or token ids"),
    "repetition_detection": Refusal(_PENALIZE),
    "return_prompt_text": Refusal("use /tokenize and /detokenize", (False,)),
    "return_token_ids": Refusal(_TOKEN_IDS, (False,)),
    "return_token_offsets": Refusal("use echo with logprobs", (False,)),
    "return_tokens_as_token_ids": Refusal(_TOKEN_IDS, (False,)),
    "structural_tag": Refusal("use tools or response_format"),
    "truncate_prompt_tokens": Refusal("shorten the prompt; /tokenize counts its tokens"),
    "use_beam_search": Refusal("use n for several outputs", (False,)),
    "vllm_xargs": Refusal(_LEAVE_OUT, ({},)),
    "watermarking": Refusal(_LEAVE_OUT, (False,)),
    # These are llama-server's.
    "adaptive_target": Refusal(_CUT_OFF, (-1,)),
    "dry_multiplier": Refusal(_PENALIZE, (0,)),
    "dynatemp_range": Refusal(_CUT_OFF, (0,)),
    "grammar_lazy": Refusal("a constraint holds from the first token, and tools need no trigger", (False,)),
    "lora": Refusal("give the name of an adapter as the model", ([],)),
    "min_keep": Refusal(_CUT_OFF, (0, 1)),
    "mirostat": Refusal(_CUT_OFF, (0,)),
    "n_indent": Refusal(_LIMIT, (0,)),
    "n_probs": Refusal("use logprobs", (0,)),
    "parse_special": Refusal("a prompt's special tokens are always read; give messages for plain text", (True,)),
    "post_sampling_probs": Refusal("logprobs are the model's own, before sampling", (False,)),
    "preserved_tokens": Refusal("set skip_special_tokens to false", ([],)),
    "reasoning_budget_message": Refusal(_LEAVE_OUT, ("",)),
    "reasoning_control": Refusal(_THINK_LESS, (False,)),
    "response_fields": Refusal(_LEAVE_OUT, ([],)),
    "return_tokens": Refusal(_TOKEN_IDS, (False,)),
    "samplers": Refusal("their order is fixed; leave it out", (_LLAMA_SERVER_DEFAULT_SAMPLERS, "edskypmxt")),
    "t_max_predict_ms": Refusal(_LIMIT, (-1, 0)),
    "tfs_z": Refusal(_CUT_OFF, (1,)),
    "top_n_sigma": Refusal(_CUT_OFF, (-1, 0)),
    "typical_p": Refusal(_CUT_OFF, (1,)),
    "with_pieces": Refusal("use return_token_strs", (False,)),
    "xtc_probability": Refusal(_CUT_OFF, (0,)),
    # These are Ollama's.
    "context": Refusal("send the whole conversation or prompt", ([],)),
    "images": Refusal("give parts of the type image_url in a chat's messages", ([],)),
    "media_io_kwargs": Refusal(_LEAVE_OUT, ({},)),
    "mm_processor_kwargs": Refusal("use an image's detail, or the model's --image-max-tokens", ({},)),
    "shift": Refusal("the context never shifts", (False,)),
    "template": Refusal("start the server with --chat-template", ("",)),
    "truncate": Refusal("shorten the prompt; /tokenize counts its tokens", (False,)),
    # These belong to SGLang, TGI and other local servers.
    "custom_logit_processor": Refusal("use logit_bias or structured_outputs"),
    "do_sample": Refusal("set temperature to 0", (True,)),
    "ebnf": Refusal("use grammar"),
    "lora_path": Refusal("give the name of an adapter as the model"),
    "min_new_tokens": Refusal("use min_tokens", (0,)),
    "no_repeat_ngram_size": Refusal(_PENALIZE, (0,)),
    "no_stop_trim": Refusal("use include_stop_str_in_output", (False,)),
    "num_beams": Refusal("there is no beam search", (1,)),
    "regex": Refusal("use structured_outputs"),
    "rep_pen": Refusal(_PENALIZE, (1,)),
    "separate_reasoning": Refusal("use reasoning_format", (True,)),
    "stop_regex": Refusal("use stop"),
    **dict.fromkeys(["banned_strings", "banned_tokens"], Refusal("use logit_bias", ([], ""))),
    **dict.fromkeys(["max_new_tokens", "max_length", "num_predict"], Refusal("use max_tokens")),
    **dict.fromkeys(["tfs", "typical"], Refusal(_CUT_OFF, (1,))),
    **dict.fromkeys(["top_a", "epsilon_cutoff", "eta_cutoff", "smoothing_factor"], Refusal(_CUT_OFF, (0,))),
    # These belong to hosted services.
    "enable_search": Refusal("offer a search function in tools", (False,)),
    "models": Refusal("name one model", ([],)),
    "prompt_mode": Refusal(_THINK_LESS),
    "random_seed": Refusal("use seed"),
    "response_schema": Refusal("use response_format"),
    "safe_prompt": Refusal("give your rules in a system message", (False,)),
    "thinking_budget": Refusal(_THINK_LESS),
    **dict.fromkeys(["data_sources", "plugins", "search_parameters"], Refusal("offer a function in tools", ([], {}))),
    **dict.fromkeys(["guardrails", "transforms"], Refusal(_LEAVE_OUT, ([],))),
    # Other servers and clients wrap the fields in these objects.
    **dict.fromkeys(
        ["extra_body", "generation_config", "nvext", "parameters", "sampling_params"],
        Refusal("give its fields at the top of the body", ({},)),
    ),
}

# Only some of the routes take these fields. Each has the values that ask for nothing on the others.
_FIELDS_BY_ROUTE: dict[str, dict[str, tuple[Any, ...]]] = {
    "/v1/chat/completions": {
        "add_generation_prompt": (True,),
        "chat_template_kwargs": ({},),
        "continue_final_message": (False,),
        "enable_thinking": (),
        "include_reasoning": (True,),
        "reasoning": ({},),
        "reasoning_effort": (),
        "reasoning_format": ("auto", "deepseek"),
        "think": (),
        "thinking": (),
        "tool_choice": ("auto", "none"),
        "tools": ([],),
        "parallel_tool_calls": (True,),
        "top_logprobs": (0,),
    },
    "/v1/completions": {"add_special_tokens": (False,), "echo": (False,), "raw": (False,), "suffix": ("",)},
    "/v1/responses": {
        "include": ([],),
        "instructions": ("",),
        "max_output_tokens": (),
        "previous_response_id": ("",),
        "text": ({},),
    },
    "/v1/messages": {"output_config": ({},), "output_format": (), "stop_sequences": ([],), "system": ("", [])},
    "/infill": {"input_extra": ([],), "input_prefix": ("",), "input_suffix": ("",)},
}
# The Responses and Messages dialects also have fields that ask for work which no route does.
_STATELESS = "send the whole conversation"
_SHORTEN = "shorten the conversation yourself"
REFUSED_IN_GENERATION = {
    **REFUSED,
    **{
        name: Refusal(f"it belongs to {route}", neutral)
        for route, fields in _FIELDS_BY_ROUTE.items()
        for name, neutral in fields.items()
    },
    "background": Refusal("use stream", (False,)),
    "compaction": Refusal(_SHORTEN),
    "container": Refusal("no code is run here"),
    "context_management": Refusal(_SHORTEN, ([],)),
    "conversation": Refusal(f"{_STATELESS}, or previous_response_id to /v1/responses"),
    "fallbacks": Refusal("name one model", ([],)),
    "image": Refusal("only text is generated"),
    "mcp_servers": Refusal("call them yourself, and offer their tools in tools", ([],)),
    "resumption": Refusal(_STATELESS),
    "thread": Refusal(_STATELESS),
    "truncation": Refusal(_SHORTEN, ("disabled",)),
}


def refused_but(*inert: str) -> dict[str, Refusal]:
    """Gives the refusals of a route on which some of those fields cannot change an answer."""
    return {name: refusal for name, refusal in REFUSED_IN_GENERATION.items() if name not in inert}


# These fields cannot change an answer, and are listed by the reason. One inside an object is named by its path.
INERT = {
    "labels and bookkeeping": """
        metadata request_id safety_identifier session_id store user
        access_programs betas billing_policy client_metadata fallback_credit_token user_profile_id workspace_id
        response_format.json_schema.name response_format.json_schema.description
    """.split(),
    "scheduling, caching and speed": """
        backend_sampling cache_prompt guided_decoding_backend id_slot keep_alive n_cache_reuse prediction
        prompt_cache_key prompt_cache_options prompt_cache_retention service_tier
        cache_control inference_geo server_timeout_minutes speed storage_routing
        messages.content.prompt_cache_breakpoint
        speculative.n_max speculative.n_min speculative.p_min speculative.type
        speculative.ngram_min_hits speculative.ngram_size_m speculative.ngram_size_n
    """.split(),
    "diagnostics, and how a stream is cut": """
        diagnostics return_progress sse_ping_interval stream_interval timings_per_token verbose
        stream_options.continuous_usage_stats stream_options.include_obfuscation
    """.split(),
    "they only tune something that is refused": """
        adaptive_decay dry_allowed_length dry_base dry_penalty_last_n dry_sequence_breakers dynatemp_exponent
        grammar_triggers mirostat_eta mirostat_tau mm_payload
        return_mm_kwargs routed_experts_prompt_start truncation_side xtc_threshold
        background_options max_tool_calls
    """.split(),
    "the tags of a thought come from its format": """
        reasoning_budget_end_tag reasoning_budget_end_tags reasoning_budget_start_tag
    """.split(),
    "the context never shifts": ["n_discard", "n_keep"],
    "decoding adds no spaces": ["spaces_between_special_tokens"],
    "a schema is always enforced": ["response_format.json_schema.strict"],
}
INERT_NAMES = frozenset(name for names in INERT.values() for name in names)


def check_fields(undeclared: Mapping[str, Any], refused: Mapping[str, Refusal], prefix: str = "") -> None:
    """Refuses each of the `refused` fields that asks for something. `prefix` is the path of the object."""
    for name, value in undeclared.items():
        if name in refused and value is not None and value not in refused[name].neutral:
            raise invalid(prefix + name, f"it is not supported; {refused[name].advice}")


def check_spelling(values: Mapping[str, Any], declared: Collection[str], refused: Collection[str]) -> None:
    """Refuses a name such as `maxTokens` or `temprature`, unless the field is also given under its right name."""
    unknown = values.keys() - {*declared, *refused, *INERT_NAMES}
    if not unknown:
        return
    if len(unknown) > _MAX_UNKNOWN_FIELDS:
        raise invalid("body", f"it may have {_MAX_UNKNOWN_FIELDS} unknown fields at most")
    names_by_letters = {_letters(name): name for name in (*declared, *refused)}
    for name in sorted(unknown):
        short_name = name[:_MAX_NAME_LENGTH]
        matches = difflib.get_close_matches(_letters(short_name), names_by_letters, n=1, cutoff=_MISSPELT_RATIO)
        if not matches or values[name] is None:
            continue
        right_name = names_by_letters[matches[0]]
        if right_name not in values:
            raise invalid(short_name, f"there is no such field; did you mean {right_name}?")


def conflicting_synonym(name: str, synonym: str) -> InvalidArgumentError:
    return invalid(name, f"it differs from {synonym}, which means the same; give one of them")


def _letters(name: str) -> str:
    return name.replace("_", "").replace("-", "").lower()
