"""A tiny random assistant for a tiny Gemma 4, and its logits from transformers."""

import torch
import transformers

from tests.support import tiny

_CLUSTERS = 17
_OWN_SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_hidden_layers": 3}
_ABSENT_PARTS = {
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": 0,
    "enable_moe_block": False,
    "use_double_wide_mlp": False,
}


def save_assistant(folder, model_settings, clusters=False, **changes):
    """Saves an assistant for the model that `tiny.save` makes of those settings."""
    settings = {"vocab_size": tiny.VOCABULARY, "num_key_value_heads": 2, "max_position_embeddings": 1024}
    settings |= model_settings | _OWN_SIZES | _ABSENT_PARTS | changes
    settings |= {"layer_types": ["sliding_attention"] * 2 + ["full_attention"], "num_kv_shared_layers": 3}
    text_type = settings.pop("model_type")
    config = transformers.AutoConfig.for_model(
        text_type.replace("_text", "_assistant"),
        text_config=transformers.AutoConfig.for_model(text_type, **settings),
        backbone_hidden_size=model_settings.get("hidden_size", 256),
        use_ordered_embeddings=clusters,
        num_centroids=_CLUSTERS,
        centroid_intermediate_top_k=5,
    )
    torch.manual_seed(2)
    assistant = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in assistant.named_parameters():
        if parameter.ndim == 1:
            # The scores have no other scale than that of the queries' norm.
            parameter.data.normal_(1, 0.2).mul_(0.3 if "q_norm" in name else 1)
        else:
            parameter.data.normal_(0, parameter.shape[1] ** -0.5)
    for name, buffer in assistant.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.normal_(1, 0.2)
        if name.endswith("token_ordering"):
            buffer.copy_(torch.randperm(len(buffer)))
    return tiny.save(folder, assistant)


@torch.no_grad()
def assistant_logits(model_folder, assistant_folder, tokens, guessed):
    """Gives the logits of the next two guesses, with the inputs that transformers' candidate generator makes."""
    model = tiny.load(model_folder)
    assistant = tiny.load(assistant_folder)
    outputs = model(torch.tensor([tokens[:-1]]), output_hidden_states=True, return_shared_kv_states=True)
    caches = dict(outputs.shared_kv_states)
    # While it decodes, transformers keeps only one window of a sliding cache.
    window = model.config.get_text_config().sliding_window
    caches["sliding_attention"] = [part[:, :, -window:] for part in caches["sliding_attention"]]
    hidden = outputs.hidden_states[-1][:, -1:]
    rows = []
    for token in (tokens[-1], guessed):
        inputs = torch.cat([model.get_input_embeddings()(torch.tensor([[token]])), hidden], dim=-1)
        guess = assistant(inputs_embeds=inputs, position_ids=torch.tensor([[len(tokens) - 1]]), shared_kv_states=caches)
        hidden = guess.last_hidden_state
        rows.append(guess.logits[0, 0])
    return torch.stack(rows).numpy()
