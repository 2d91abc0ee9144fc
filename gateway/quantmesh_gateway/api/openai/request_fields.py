"""The request fields of OpenAI, vLLM and llama-server that have no effect here: refused, or safe to ignore.

Those that are honoured are declared in `requests.py`. A field that none of the three defines is ignored.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from quantmesh_protos.errors import invalid


class Refusal(NamedTuple):
    advice: str
    neutral: tuple[Any, ...] = ()  # values that ask for nothing, and pass as null does


_LEAVE_OUT = "leave it out"
_CUT_OFF = "use temperature, top_p, top_k or min_p"
_PENALIZE = "use repetition_penalty, presence_penalty or frequency_penalty"
_LIMIT = "use max_tokens or stop"
_THINK_LESS = "use thinking_token_budget or reasoning_effort"
_TOKEN_IDS = "gRPC and the Python client return token ids"
_SAMPLERS = ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"]

REFUSED = {
    # OpenAI
    "audio": Refusal("only text is generated"),
    "function_call": Refusal("use tool_choice", ("none", "auto")),
    "functions": Refusal("use tools", ([],)),
    "modalities": Refusal("only text is generated", (["text"],)),
    "moderation": Refusal(_LEAVE_OUT),
    "verbosity": Refusal("ask for the length in a message", ("medium",)),
    "web_search_options": Refusal("offer a search function in tools"),
    # vLLM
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
    # llama-server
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
    "samplers": Refusal("their order is fixed; leave it out", (_SAMPLERS, "edskypmxt")),  # its default
    "t_max_predict_ms": Refusal(_LIMIT, (-1, 0)),
    "tfs_z": Refusal(_CUT_OFF, (1,)),
    "top_n_sigma": Refusal(_CUT_OFF, (-1, 0)),
    "typical_p": Refusal(_CUT_OFF, (1,)),
    "with_pieces": Refusal("use return_token_strs", (False,)),
    "xtc_probability": Refusal(_CUT_OFF, (0,)),
}

# Fields that cannot change an answer, by the reason. One inside an object is named by its path.
INERT = {
    "labels and bookkeeping": """
        metadata request_id safety_identifier session_id store user
        response_format.json_schema.name response_format.json_schema.description
    """.split(),
    "scheduling, caching and speed": """
        backend_sampling cache_prompt guided_decoding_backend id_slot n_cache_reuse prediction priority
        prompt_cache_key prompt_cache_options prompt_cache_retention service_tier
        messages.content.prompt_cache_breakpoint
        speculative.n_max speculative.n_min speculative.p_min speculative.type
        speculative.ngram_min_hits speculative.ngram_size_m speculative.ngram_size_n
    """.split(),
    "diagnostics, and how a stream is cut": """
        return_progress sse_ping_interval stream_interval timings_per_token verbose
        stream_options.continuous_usage_stats stream_options.include_obfuscation
    """.split(),
    "they only tune something that is refused": """
        adaptive_decay dry_allowed_length dry_base dry_penalty_last_n dry_sequence_breakers dynatemp_exponent
        grammar_triggers media_io_kwargs mirostat_eta mirostat_tau mm_payload mm_processor_kwargs
        return_mm_kwargs routed_experts_prompt_start truncation_side xtc_threshold
    """.split(),
    "the tags of a thought come from its format": """
        reasoning_budget_end_tag reasoning_budget_end_tags reasoning_budget_start_tag
    """.split(),
    "the context never shifts": ["n_discard", "n_keep"],
    "decoding adds no spaces": ["spaces_between_special_tokens"],
    "a schema is always enforced": ["response_format.json_schema.strict"],
}


def check_fields(undeclared: Mapping[str, Any], refused: Mapping[str, Refusal], prefix: str = "") -> None:
    for name, value in undeclared.items():
        if name in refused and value is not None and value not in refused[name].neutral:
            raise invalid(prefix + name, f"it is not supported; {refused[name].advice}")
