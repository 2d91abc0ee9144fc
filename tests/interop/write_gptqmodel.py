"""Runs in gptqmodel's environment: quantizes a folder, then saves what gptqmodel itself reads back.

write_gptqmodel.py JOB.json
"""

import json
import os
import sys
from pathlib import Path

os.environ.update(GPTQMODEL_CPU_WORKERS="2", GPTQMODEL_DISABLE_PACK_EXT="1", TORCHDYNAMO_DISABLE="1")

import torch
from gptqmodel import BACKEND, GPTQModel, QuantizeConfig
from safetensors.torch import save_file

job = json.loads(Path(sys.argv[1]).read_text())
backend = BACKEND.TORCH_AWQ if job["settings"].get("quant_method") == "awq" else BACKEND.TORCH
model = GPTQModel.load(job["dense"], QuantizeConfig(device="cpu", offload_to_disk=False, **job["settings"]))
model.quantize(job["texts"], batch_size=1, backend=backend)
model.save(job["folder"])

model = GPTQModel.load(job["folder"], device="cpu", backend=backend, dtype=torch.bfloat16)
found = {}
with torch.no_grad():
    found["logits"] = model(torch.tensor([job["tokens"]])).logits[0].float()
    for name, module in model.model.named_modules():
        if hasattr(module, "qweight"):
            identity = torch.eye(module.in_features, dtype=torch.bfloat16)
            module.bias = None
            found[name] = module(identity).T.float().contiguous()
save_file(found, job["found"])
