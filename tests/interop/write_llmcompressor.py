"""Runs in llmcompressor's environment: quantizes a folder, then saves the weights that transformers reads back.

write_llmcompressor.py JOB.json
"""

import json
import sys
from pathlib import Path

import torch
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import GPTQModifier, QuantizationModifier
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

job = json.loads(Path(sys.argv[1]).read_text())
modifier = GPTQModifier if job["settings"].pop("calibrated", False) else QuantizationModifier
model = AutoModelForCausalLM.from_pretrained(job["dense"], dtype=torch.bfloat16)
tokenizer = AutoTokenizer.from_pretrained(job["dense"])
oneshot(
    model=model,
    processor=tokenizer,
    recipe=modifier(ignore=["lm_head"], **job["settings"]),
    dataset=Dataset.from_dict(dict(tokenizer(job["texts"]))),
    num_calibration_samples=len(job["texts"]),
    max_seq_length=64,
)
model.save_pretrained(job["folder"], save_compressed=True)
tokenizer.save_pretrained(job["folder"])

model = AutoModelForCausalLM.from_pretrained(job["folder"], dtype=torch.bfloat16)
with torch.no_grad():
    model(torch.tensor([job["tokens"]]))  # The first pass decodes the weights.
linears = {name: module for name, module in model.named_modules() if hasattr(module, "quantization_scheme")}
save_file({name: module.weight.data.float().contiguous() for name, module in linears.items()}, job["found"])
