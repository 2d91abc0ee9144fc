"""A GGUF file's tokenizer, special tokens and chat template."""

from pathlib import Path

from tokenizers import Tokenizer, processors

from quantmesh_loader.readers.gguf.vocabulary import build_tokenizer
from quantmesh_loader.readers.special_tokens import add_tokenizer, token_ids
from quantmesh_loader.sources.gguf_header import read_header
from quantmesh_protos.errors import InvalidArgumentError
from quantmesh_protos.sampling import read_defaults
from quantmesh_protos.v1.model_pb2 import TextSpec

TEMPLATE_NAMES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
_END_TOKEN_NAMES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
SAMPLING_NAMES = {
    "temp": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}


def read_text(path: Path) -> TextSpec:
    metadata = read_header(path).metadata
    tokens: list[str] = metadata.get("tokenizer.ggml.tokens", list, [])
    defaults = _SENTENCEPIECE_IDS if metadata.get("tokenizer.ggml.model", str, "") == "llama" else {}
    given = {
        name: metadata.count(f"tokenizer.ggml.{name}_token_id", defaults.get(name, -1), least=-1, most=2**32)
        for name in (*TEMPLATE_NAMES, *_END_TOKEN_NAMES)
    }
    ids = {name: index for name, index in given.items() if 0 <= index < len(tokens)}
    sampling_defaults = {name: metadata.values.get(f"general.sampling.{key}") for key, name in SAMPLING_NAMES.items()}
    spec = TextSpec(
        chat_template=metadata.get("tokenizer.chat_template", str, ""),
        tool_template=metadata.get("tokenizer.chat_template.tool_use", str, ""),
        end_token_ids=[ids[name] for name in _END_TOKEN_NAMES if name in ids],
        sampling_defaults=read_defaults(sampling_defaults),
        suppressed_token_ids=token_ids(metadata.values.get("tokenizer.ggml.suppress_tokens")),
    )
    try:
        tokenizer, adds_bos = build_tokenizer(metadata)
    except InvalidArgumentError as error:
        spec.tokenizer_problem = str(error)
        return spec
    if metadata.values.get("general.architecture") == "bert":
        _frame_for_encoder(tokenizer)
    # The first files of Gemma 4 say to add no BOS, but the model writes nonsense without one.
    if metadata.values["tokenizer.ggml.model"] != "gemma4":
        adds_bos = metadata.get("tokenizer.ggml.add_bos_token", bool, adds_bos)
    return add_tokenizer(
        spec,
        tokenizer,
        {known: tokens[ids[name]] for name, known in TEMPLATE_NAMES.items() if name in ids},
        add_bos=adds_bos,
        add_eos=metadata.get("tokenizer.ggml.add_eos_token", bool, False),
    )


def _frame_for_encoder(tokenizer: Tokenizer) -> None:
    """Has the tokenizer put BERT's or RoBERTa's tokens around a text, and around a pair."""
    for first, last, pair in (
        ("[CLS]", "[SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1"),
        ("<s>", "</s>", "<s> $A </s> </s> $B </s>"),
    ):
        tokens = [(token, tokenizer.token_to_id(token)) for token in (first, last)]
        if all(index is not None for _, index in tokens):
            tokenizer.post_processor = processors.TemplateProcessing(f"{first} $A {last}", pair, tokens)
            return
