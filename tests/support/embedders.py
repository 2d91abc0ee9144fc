"""Embedding models and cross-encoders: real ones from the Hub, and tiny random ones from transformers."""

import functools
import io
import json
from pathlib import Path

import sentencepiece
import torch
import transformers
from huggingface_hub import hf_hub_download

from quantmesh_loader.sources.source import find_model
from quantmesh_protos.options import SourceOptions
from tests.support import converter, tiny

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
E5 = "intfloat/e5-small-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = [*tiny.PROSE.split(". "), "Köln, 東京 and naïve CAFÉS 🙂", "  two\tspaces  ", "a"]


@functools.cache
def download(repo):
    return find_model(SourceOptions(model=repo), lambda *_: None).path


def _save_random(folder, kind, config_kind, **settings):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = kind(config_kind(**sizes, **settings))
    for name, parameter in model.named_parameters():
        is_norm = name.endswith("LayerNorm.weight")
        parameter.data.normal_(is_norm, 0.2 if parameter.ndim == 1 else 1.5 * parameter.shape[-1] ** -0.5)
    model.save_pretrained(folder)


def _save_small_unigram_tokenizer(folder):
    """Trains a tokenizer of XLM-RoBERTa's kind on `tiny.PROSE`, and gives the size of its vocabulary."""
    model = io.BytesIO()
    lines = iter(tiny.PROSE.splitlines())
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines, model_writer=model, vocab_size=150, num_threads=1, minloglevel=2
    )
    Path(folder, "sentencepiece.bpe.model").write_bytes(model.getvalue())
    tokenizer = transformers.XLMRobertaTokenizer.from_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return len(tokenizer)


def _link_real_unigram_tokenizer(folder):
    """Links XLM-RoBERTa's own tokenizer, and gives the size of its vocabulary."""
    for name in ("tokenizer.json", "sentencepiece.bpe.model"):
        Path(folder, name).symlink_to(hf_hub_download("FacebookAI/xlm-roberta-base", name))
    return 250_002


def save_xlm_roberta(folder, kind=transformers.XLMRobertaModel, real_tokenizer=True, **settings):
    """Saves a tiny random model. The real tokenizer is so large that each reading of it takes seconds."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    vocab_size = _link_real_unigram_tokenizer(folder) if real_tokenizer else _save_small_unigram_tokenizer(folder)
    settings |= {"vocab_size": vocab_size, "max_position_embeddings": 1026, "type_vocab_size": 1}
    _save_random(folder, kind, transformers.XLMRobertaConfig, **settings)
    return Path(folder)


def save_bert(folder, kind=transformers.BertModel, **settings):
    """Its vocabulary is the words of `tiny.PROSE`, so it needs no download."""
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(set(tiny.PROSE.lower().split()))]
    _save_random(folder, kind, transformers.BertConfig, vocab_size=len(words), **settings)
    transformers.BertTokenizer(vocab={word: index for index, word in enumerate(words)}).save_pretrained(folder)
    return Path(folder)


def add_modules(folder, pooling, *more):
    """Writes the files as sentence-transformers 2 did, which most published models have."""
    paths = {"Transformer": "", "Pooling": "1_Pooling"} | {name: f"2_{name}" for name in more}
    modules = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{name}"}
        for index, (name, path) in enumerate(paths.items())
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir(exist_ok=True)
    width = json.loads((folder / "config.json").read_text())["hidden_size"]
    modes = {"pooling_mode_mean_tokens": False, f"pooling_mode_{pooling}": True}
    (folder / "1_Pooling/config.json").write_text(json.dumps({"word_embedding_dimension": width, **modes}))
    return folder


def to_gguf(folder, path, outtype="f32"):
    """Runs llama.cpp's own converter, with the model's real vocabulary."""
    converter.run_script("convert_hf_to_gguf.py", folder, "--outfile", path, "--outtype", outtype)
    return path
