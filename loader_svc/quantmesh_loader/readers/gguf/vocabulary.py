"""Builds a `tokenizers.Tokenizer` from a GGUF file's metadata."""

from typing import Any

import numpy as np
from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from quantmesh_loader.readers.gguf.splittings import SPLITTINGS
from quantmesh_loader.readers.special_tokens import AMBIGUOUS_END_SPELLINGS, END_SPELLINGS
from quantmesh_loader.settings import Settings

_PHI3_KEEPS_WHITESPACE = ("<unk>", "<s>", "<|endoftext|>")


def build_tokenizer(metadata: Settings) -> tuple[Tokenizer, bool]:
    """Gives the tokenizer without a post-processor, and whether its kind adds BOS by default."""
    kind = metadata.get("tokenizer.ggml.model", str)
    if kind not in _BUILDERS:
        raise metadata.error(f"the tokenizer model {kind!r:.60} is not supported")
    tokens: list[str] = metadata.get("tokenizer.ggml.tokens", list)
    types = _per_token(metadata, "tokenizer.ggml.token_type", len(tokens), TokenType.NORMAL)
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer, adds_bos = _BUILDERS[kind](metadata, tokens, vocabulary)
    tokenizer.add_tokens(_added_tokens(metadata, tokens, types))
    return tokenizer, adds_bos


def _added_tokens(metadata: Settings, tokens: list[str], types: list[float]) -> list[AddedToken]:
    """Lists the tokens that are matched whole, before any other splitting."""
    # GGUF cannot say that a token swallows the whitespace after it, so llama.cpp knows Phi-3's by the model's name.
    name = metadata.get("general.name", str, "").lower()
    is_phi3 = "phi-3" in name or "phi3" in name
    template = metadata.get("tokenizer.chat_template", str, "")
    eos = metadata.count("tokenizer.ggml.eos_token_id", -1, least=-1, most=2**32)
    added = []
    for index, (token, token_type) in enumerate(zip(tokens, types, strict=True)):
        # Converters have given end tokens the wrong type. But Qwen's and Gemma's "</s>" is ordinary text.
        if token in END_SPELLINGS:
            is_end_token = token_type == TokenType.USER_DEFINED or index == eos or token in template
        else:
            is_end_token = token in AMBIGUOUS_END_SPELLINGS and (index == eos or token in template)
        special = is_end_token or token_type in (TokenType.UNKNOWN, TokenType.CONTROL)
        if special or token_type == TokenType.USER_DEFINED:
            rstrip = is_phi3 and token not in _PHI3_KEEPS_WHITESPACE
            added.append(AddedToken(token, special=special, normalized=False, rstrip=rstrip))
    return added


def _per_token(metadata: Settings, key: str, count: int, default: float) -> list[float]:
    values = metadata.get(key, np.ndarray, np.full(count, default))
    if len(values) != count:
        raise metadata.error(f"{key} has {len(values)} entries for {count} tokens")
    return list(values.tolist())


def _merges(metadata: Settings, vocabulary: dict[str, int]) -> list[tuple[str, str]]:
    pairs = (merge.partition(" ") for merge in metadata.get("tokenizer.ggml.merges", list))
    return [(a, b) for a, _, b in pairs if a in vocabulary and b in vocabulary and a + b in vocabulary]


def _byte_level(metadata: Settings, tokens: list[str], vocabulary: dict[str, int]) -> tuple[Tokenizer, bool]:
    pre = metadata.get("tokenizer.ggml.pre", str, "")
    if pre not in SPLITTINGS:
        problem = f"{pre!r:.60}, which is not one of {', '.join(SPLITTINGS)}" if pre else "missing"
        raise metadata.error(f"tokenizer.ggml.pre is {problem}, so how to split text is unknown")
    splitting = SPLITTINGS[pre]
    merges = _merges(metadata, vocabulary)
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=splitting.whole_words))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    if metadata.get("tokenizer.ggml.normalizer.nfc", bool, False):
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer, splitting.adds_bos


def _sentencepiece(metadata: Settings, tokens: list[str], vocabulary: dict[str, int]) -> tuple[Tokenizer, bool]:
    """Builds SentencePiece's BPE, for which a GGUF file has scores and no merges.

    SentencePiece joins the two neighbours whose union has the highest score. So every way to cut a token into two
    tokens is a merge, ranked by that token's score.
    """
    scores = _per_token(metadata, "tokenizer.ggml.scores", len(tokens), 0)
    ranked_cuts = sorted(
        (-score, index, -cut)
        for index, (token, score) in enumerate(zip(tokens, scores, strict=True))
        for cut in range(1, min(len(token), 256))
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    )
    merges = [(tokens[index][:-negated_cut], tokens[index][-negated_cut:]) for _, index, negated_cut in ranked_cuts]
    unknown = "<unk>" if "<unk>" in vocabulary else None
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, byte_fallback=True, fuse_unk=True))
    prefixed = metadata.get("tokenizer.ggml.add_space_prefix", bool, True)
    return _with_marked_spaces(tokenizer, prefixed), True


def _gemma4(metadata: Settings, tokens: list[str], vocabulary: dict[str, int]) -> tuple[Tokenizer, bool]:
    """Builds a BPE that has SentencePiece's spaces and bytes, but merges by rank."""
    unknown = "<unk>" if "<unk>" in vocabulary else None
    model = models.BPE(vocabulary, _merges(metadata, vocabulary), unk_token=unknown, byte_fallback=True, fuse_unk=True)
    return _with_marked_spaces(Tokenizer(model), prefixed=False), True


def _with_marked_spaces(tokenizer: Tokenizer, prefixed: bool) -> Tokenizer:
    """Makes a tokenizer write spaces as "▁", and if it is `prefixed` put one before the text."""
    before: list[Any] = [normalizers.Replace(" ", "▁")]
    after = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if prefixed:
        before.insert(0, normalizers.Prepend("▁"))
        after.append(decoders.Strip(" ", 1, 0))
    tokenizer.normalizer = normalizers.Sequence(before)
    tokenizer.decoder = decoders.Sequence(after)
    return tokenizer


def _wordpiece(metadata: Settings, tokens: list[str], vocabulary: dict[str, int]) -> tuple[Tokenizer, bool]:
    """Builds BERT's tokenizer. GGUF marks the pieces that begin a word with "▁", where BERT marks the others."""
    types = _per_token(metadata, "tokenizer.ggml.token_type", len(tokens), TokenType.NORMAL)
    pieces = {}
    for index, (token, token_type) in enumerate(zip(tokens, types, strict=True)):
        if token_type != TokenType.NORMAL:
            pieces[token] = index
        else:
            pieces[token[1:] if token.startswith("▁") else f"##{token}"] = index
    tokenizer = Tokenizer(models.WordPiece(pieces, unk_token="[UNK]"))
    lowercase = metadata.get("tokenizer.ggml.normalizer.lowercase", bool, True)
    strip_accents = metadata.get("tokenizer.ggml.normalizer.strip_accents", bool, lowercase)
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lowercase, strip_accents=strip_accents)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    return tokenizer, True


def _unigram(metadata: Settings, tokens: list[str], vocabulary: dict[str, int]) -> tuple[Tokenizer, bool]:
    """Builds XLM-RoBERTa's tokenizer, which takes the likeliest way to cut a word."""
    if "<unk>" not in vocabulary or not metadata.get("tokenizer.ggml.add_space_prefix", bool, True):
        raise metadata.error("a t5 tokenizer is supported only with <unk> and with add_space_prefix")
    scores = _per_token(metadata, "tokenizer.ggml.scores", len(tokens), 0)
    tokenizer = Tokenizer(models.Unigram(list(zip(tokens, scores, strict=True)), vocabulary["<unk>"], False))
    if "tokenizer.ggml.precompiled_charsmap" in metadata:
        try:
            table = metadata.get("tokenizer.ggml.precompiled_charsmap", np.ndarray).tobytes()
            tokenizer.normalizer = normalizers.Precompiled(table)
        except Exception:  # The library raises nothing narrower.
            raise metadata.error("tokenizer.ggml.precompiled_charsmap is corrupt") from None
    trims = metadata.get("tokenizer.ggml.remove_extra_whitespaces", bool, False)
    steps: list[Any] = [pre_tokenizers.WhitespaceSplit()] if trims else []
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, pre_tokenizers.Metaspace()])
    tokenizer.decoder = decoders.Metaspace()
    return tokenizer, False


_BUILDERS = {"gpt2": _byte_level, "llama": _sentencepiece, "gemma4": _gemma4, "bert": _wordpiece, "t5": _unigram}
