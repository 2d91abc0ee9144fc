"""Gives a tiny Qwen3.5 a prediction head, which transformers' own layer computes."""

import copy

import numpy as np
import torch
from safetensors.torch import load_file
from transformers.modeling_layers import MtpLayer

from quantmesh_kernels.draws import Draw, Drawn
from tests.support import tiny

_NAMES = {
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "eh_proj": "fc",
    "mtp_block": "layers.0",
    "post_norm": "norm",
}


def add_head(folder):
    """Saves a head into the folder, and gives a function from tokens to the head's logits for the next two guesses."""
    model = tiny.load(folder)
    text = model.get_decoder()
    index = text.config.layer_types.index("full_attention")
    torch.manual_seed(1)
    head = MtpLayer(text.config, type(text.layers[index]), type(text.norm), index).eval()
    head.mtp_block = copy.deepcopy(text.layers[index])
    for name, parameter in head.named_parameters():
        if not name.startswith("mtp_block"):
            parameter.data.normal_(0, 0.2 if parameter.ndim == 1 else parameter.shape[1] ** -0.5)
    tensors = {}
    for name, tensor in head.state_dict().items():
        module, _, rest = name.partition(".")
        if module != "mtp_block":
            tensors[f"mtp.{_NAMES[module]}.{rest}"] = tensor
    # The block's tensors are copied as they were saved, with any experts apart.
    for name, tensor in load_file(folder / "model.safetensors").items():
        if rest := name.partition(f"layers.{index}.")[2]:
            tensors[f"mtp.layers.0.{rest}"] = tensor
    tiny.edit_tensors(folder, tensors)

    def run(tokens, hidden):
        positions = torch.arange(len(tokens))[None]
        embedded = text.embed_tokens(torch.tensor([tokens]))
        mask = torch.full((len(tokens),) * 2, -torch.inf).triu(1)[None, None]
        rope = text.rotary_emb(
            embedded, positions.expand(3, 1, -1) if "qwen3_5" in text.config.model_type else positions
        )
        return head(embedded, hidden, rope, mask, positions, None)

    @torch.no_grad()
    def guess(tokens, guessed, start=0):
        """The head is given the model's hidden states from the position `start` on."""
        hidden = text(torch.tensor([tokens[:-1]])).last_hidden_state[:, start:]
        tokens = tokens[start:]
        first = run(tokens[1:], hidden)[:, -1:]
        second = run([*tokens[1:], guessed], torch.cat([hidden, first], 1))[:, -1:]
        return model.lm_head(torch.cat([first, second], 1))[0].numpy()

    return guess


def centred(logits):
    return logits - logits.mean(axis=1, keepdims=True)


def centred_head_logits(engine, request, first_guess):
    """The logits of an engine's next two guesses, from the log-probabilities of every token."""
    head = engine._speculator._head
    rows = [head.predict(request, path, Draw(logprobs=engine.vocab_size)) for path in [(), (first_guess,)]]
    return centred(np.array([_logits_of(row) for row in rows]))


def _logits_of(row):
    """A GPU gives the log-probability of every token in place of the logits."""
    if not isinstance(row, Drawn):
        return row
    return np.array(row.scores.top_logprobs)[np.argsort(row.scores.top_tokens)]
