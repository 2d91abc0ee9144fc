"""Runs in vLLM's environment: for each case on its command line, prints the log-probabilities of a prompt."""

import json
import os
import sys

os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0" if sys.argv[1] == "engine" else "1"


def through_the_engine(tokens, options):
    import quantmesh

    with quantmesh.LLM(engine="vllm", **options) as llm:
        return llm.generate([tokens], quantmesh.SamplingParams(max_tokens=1, prompt_logprobs=5))[0]


def through_the_plugin(tokens, arguments):
    import vllm

    llm = vllm.LLM(**arguments)
    return llm.generate([{"prompt_token_ids": tokens}], vllm.SamplingParams(max_tokens=1, prompt_logprobs=5))[0]


def stand_in_for_the_int4_kernel():
    """vLLM has none below AVX-512. It still loads the tensors itself, and compressed-tensors' own code decodes them."""
    import torch
    from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
    from vllm.model_executor.kernels.linear.mixed_precision.cpu import CPUWNA16LinearKernel

    def multiply(kernel, layer, x, bias=None):
        scale = layer.weight_scale.float()
        codes = unpack_from_int32(layer.weight_packed.data, 4, torch.Size([len(scale), x.shape[-1]]))
        groups = codes.float().unflatten(1, (scale.shape[1], -1))
        if kernel.config.zero_points:
            groups -= unpack_from_int32(layer.weight_zero_point.data, 4, scale.shape, packed_dim=0)[:, :, None]
        return torch.nn.functional.linear(x, (groups * scale[:, :, None]).flatten(1).to(x.dtype), bias)

    CPUWNA16LinearKernel.process_weights_after_loading = lambda *_: None
    CPUWNA16LinearKernel.apply_weights = multiply


if __name__ == "__main__":
    way, tokens, *cases = sys.argv[1:]
    if "compressed-tensors" in cases[0]:
        stand_in_for_the_int4_kernel()
    for case in cases:
        result = (through_the_engine if way == "engine" else through_the_plugin)(json.loads(tokens), json.loads(case))
        scores = [
            [(token, score.logprob) for token, score in position.items()] for position in result.prompt_logprobs[1:]
        ]
        print("scores", json.dumps(scores), flush=True)
