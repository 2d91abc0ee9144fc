"""Random LoRA adapters from PEFT, and PEFT's own logits under them."""

import json
import shutil

import peft
import torch

from tests.support import converter, tiny


def save(base, folder, seed=0, **settings):
    """Gives the folder. Unlike a fresh adapter, this one changes the logits."""
    torch.manual_seed(seed)
    config = peft.LoraConfig(**{"r": 6, "lora_alpha": 9, "target_modules": "all-linear"} | settings)
    model = peft.get_peft_model(tiny.load(base), config)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(0, 0.1)
    model.save_pretrained(folder, save_embedding_layers=False)
    return folder


def save_with_infill_template(scripted_base, folder):
    """Gives an adapter whose template has the scripted model write "a + b", and then this adapter's own end token."""
    save(scripted_base, folder, target_modules=["q_proj"])
    shutil.copy(scripted_base / "tokenizer.json", folder)
    config = {"eos_token": "<|file_sep|>", "chat_template": "{{ messages[0].content }}<|fim_middle|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def logits(base, adapter, tokens=tiny.TOKENS):
    return tiny.logits(peft.PeftModel.from_pretrained(tiny.load(base), adapter).eval(), tokens)


def to_gguf(base, adapter, path):
    """Runs llama.cpp's own converter."""
    converter.run_script("convert_lora_to_gguf.py", adapter, "--base", base, "--outfile", path, "--outtype", "f32")
    return path
