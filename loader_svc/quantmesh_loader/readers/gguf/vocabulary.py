"""Builds a `tokenizers.Tokenizer` from a GGUF file's metadata."""

from dataclasses import dataclass

import numpy as np
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from quantmesh_loader.readers.special_tokens import END_SPELLINGS
from quantmesh_loader.settings import Settings

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
_PHI3_KEEPS_WHITESPACE = ("<unk>", "<s>", "<|endoftext|>")

# These patterns are part of each vocabulary's definition.
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LLAMA3 = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
_QWEN2 = _LLAMA3.replace("{1,3}", "")
_TEKKEN = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
_GPT4O = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}?|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}?|\p{{N}}{{1,3}}"
    rf"| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
)


@dataclass(frozen=True)
class _Splitting:
    patterns: tuple[str, ...]  # applied in turn
    whole_words: bool = False  # a word that is in the vocabulary skips the merges
    adds_bos: bool = False  # unless the file says otherwise


# By the value of tokenizer.ggml.pre.
_SPLITTINGS = {
    **dict.fromkeys(["gpt-2", "phi-2"], _Splitting((_GPT2,))),
    **dict.fromkeys(["llama-bpe", "llama3", "llama-v3"], _Splitting((_LLAMA3,), whole_words=True, adds_bos=True)),
    **dict.fromkeys(["dbrx", "smaug-bpe"], _Splitting((_LLAMA3,))),
    **dict.fromkeys(["qwen2", "deepseek-r1-qwen"], _Splitting((_QWEN2,))),
    "gpt-4o": _Splitting((_GPT4O,)),
    "smollm": _Splitting((r"\p{N}", _GPT2)),
    "tekken": _Splitting((_TEKKEN,), whole_words=True, adds_bos=True),
}


def build_tokenizer(metadata: Settings) -> tuple[Tokenizer, bool]:
    """The tokenizer without a post-processor, and whether its kind adds BOS by default."""
    kind = metadata.get("tokenizer.ggml.model", str)
    if kind not in _BUILDERS:
        raise metadata.error(f"the tokenizer model {kind!r:.60} is not supported")
    tokens: list[str] = metadata.get("tokenizer.ggml.tokens", list)
    types = _per_token(metadata, "tokenizer.ggml.token_type", len(tokens), _NORMAL)
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer, adds_bos = _BUILDERS[kind](metadata, tokens, vocabulary)
    tokenizer.add_tokens(_added_tokens(metadata, tokens, types))
    return tokenizer, adds_bos


def _added_tokens(metadata: Settings, tokens: list[str], types: list[float]) -> list[AddedToken]:
    """The tokens that are matched whole, before any other splitting."""
    # GGUF cannot say that a token swallows the whitespace after it, so llama.cpp knows Phi-3's by the model's name.
    name = metadata.get("general.name", str, "").lower()
    strips = "phi-3" in name or "phi3" in name
    template = metadata.get("tokenizer.chat_template", str, "")
    eos = metadata.count("tokenizer.ggml.eos_token_id", -1, least=-1, most=2**32)
    added = []
    for index, (token, token_type) in enumerate(zip(tokens, types, strict=True)):
        # Converters have given end tokens the wrong type. But Qwen's "</s>", which ends nothing, is ordinary text.
        ends = token in END_SPELLINGS and (token_type == _USER_DEFINED or index == eos or token in template)
        special = ends or token_type in (_UNKNOWN, _CONTROL)
        if special or token_type == _USER_DEFINED:
            rstrip = strips and token not in _PHI3_KEEPS_WHITESPACE
            added.append(AddedToken(token, special=special, normalized=False, rstrip=rstrip))
    return added


def _per_token(metadata: Settings, key: str, count: int, default: float) -> list[float]:
    values = metadata.get(key, np.ndarray, np.full(count, default))
    if len(values) != count:
        raise metadata.error(f"{key} has {len(values)} entries for {count} tokens")
    return list(values.tolist())


def _byte_level(metadata: Settings, tokens: list[str], vocabulary: dict[str, int]) -> tuple[Tokenizer, bool]:
    pre = metadata.get("tokenizer.ggml.pre", str, "")
    if pre not in _SPLITTINGS:
        problem = f"{pre!r:.60}, which is not one of {', '.join(_SPLITTINGS)}" if pre else "missing"
        raise metadata.error(f"tokenizer.ggml.pre is {problem}, so how to split text is unknown")
    splitting = _SPLITTINGS[pre]
    pairs = (merge.partition(" ") for merge in metadata.get("tokenizer.ggml.merges", list))
    merges = [(a, b) for a, _, b in pairs if a in vocabulary and b in vocabulary and a + b in vocabulary]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=splitting.whole_words))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer, splitting.adds_bos


def _sentencepiece(metadata: Settings, tokens: list[str], vocabulary: dict[str, int]) -> tuple[Tokenizer, bool]:
    """SentencePiece joins the neighbours whose union scores highest, so each way to halve a piece is a merge."""
    scores = _per_token(metadata, "tokenizer.ggml.scores", len(tokens), 0)
    halvings = sorted(
        (-score, index, -cut)
        for index, (token, score) in enumerate(zip(tokens, scores, strict=True))
        for cut in range(1, min(len(token), 256))
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    )
    merges = [(tokens[index][:-cut], tokens[index][-cut:]) for _, index, cut in halvings]
    unknown = "<unk>" if "<unk>" in vocabulary else None
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, byte_fallback=True, fuse_unk=True))
    prefixed = metadata.get("tokenizer.ggml.add_space_prefix", bool, True)
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁")] * prefixed + [normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()] + [decoders.Strip(" ", 1, 0)] * prefixed
    )
    return tokenizer, True


_BUILDERS = {"gpt2": _byte_level, "llama": _sentencepiece}
