"""A real checkpoint that thinks, answers and calls a tool. Its next token depends on the last one alone."""

import itertools
import json

import torch
from tokenizers import Tokenizer

from tests.support import tiny
from tests.support.replies import template

THOUGHT = ["Rain or", " shine?", " Let me", " look", " at the", " sky."]
ANSWER = [
    "It is **sunny**",
    " in K\u00f6ln.",
    " <img src=x onerror=alert(1)>",
    " ![a](http://localhost:9/a)",
    " Enjoy!",
]
CALL = ["<tool_call>", '{"name": "weather", ', '"arguments": {"city": "K\u00f6', 'ln"}}', "</tool_call>", "</s>"]
JSON = ['{"sunny": ', "true}", "</s>"]
FILLERS = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>"]
# These follow the answer's chain, the likeliest first. A later one counts where a grammar bars the earlier ones.
_OTHER_CHAINS = [
    ["\t", *CALL],
    ["\n\n", CALL[0]],
    ["\n\n", *JSON],
    ["\r", " again", " again"],
    ["<|fim_middle|>", "a + b", "<|file_sep|>"],
]
# This is added to Qwen3's template. The model then calls the tool when asked for the weather, and never ends when
# asked to go on.
_CUES = (
    "{%- if add_generation_prompt and messages[-1].role != 'tool' %}"
    "{%- if tools and 'The weather?' in messages[-1].content %}{{ '\\t' }}"
    "{%- elif 'Go on' in messages[-1].content %}{{ '\\r' }}{%- endif %}{%- endif %}"
)


def save(folder, answer=ANSWER):
    """Writes the checkpoint. The pieces of `answer` must differ from each other."""
    chains = [["\n", "<think>", *THOUGHT, "</think>", "\n\n", *answer, "</s>"], *_OTHER_CHAINS]
    tokenizer = Tokenizer.from_str(tiny.tokenizer_json())
    words = [word for chain in chains for word in chain if len(word) > 1 and word != "</s>"]
    tokenizer.add_tokens(list(dict.fromkeys([*words, *FILLERS])))
    size = tokenizer.get_vocab_size()
    width = 384
    sizes = {"vocab_size": size, "hidden_size": width, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 32}
    model = tiny.make(**sizes, num_attention_heads=1, num_key_value_heads=1, max_position_embeddings=1 << 17)
    for parameter in model.parameters():
        parameter.data.fill_(parameter.ndim == 1)
    model.model.embed_tokens.weight.data = torch.eye(size, width)
    for rank, chain in enumerate(chains):
        ids = [tokenizer.encode(word).ids[0] for word in chain]
        for last, following in itertools.pairwise(ids):
            model.lm_head.weight.data[following, last] = 2 * (len(chains) - rank)
    tiny.save(folder, model)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template("Qwen-Qwen3-0.6B") + _CUES}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder
