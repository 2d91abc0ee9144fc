"""Sampling on the device, and planning a step while one runs."""

import itertools

import numpy as np
import pytest
import torch

from quantmesh import LLM, SamplingParams
from quantmesh_infer.engine.sampler import sample, sampler_settings, uniform
from quantmesh_kernels.gpu.device import open_device
from quantmesh_kernels.gpu.sampling import ON_HOST, Sampler
from tests.support import tiny
from tests.support.compare import EXACT

SETTINGS = [
    SamplingParams(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
    for temperature, top_k, top_p, min_p in itertools.product((0, 0.7, 1.3), (0, 40, 9999), (1, 0.9, 0.01), (0, 0.05))
]


def on_device(logits, settings):
    device = open_device("float32")
    draws = [(*sampler_settings(params), uniform(7, row)) for row, params in enumerate(settings)]
    return Sampler(draws, device)(torch.from_numpy(logits).to(device.place)).tolist()


@pytest.mark.parametrize("settings", [SETTINGS * 4, *([each] * 4 for each in SETTINGS[::5])])
def test_the_device_picks_the_hosts_token(settings):
    logits = np.random.default_rng(0).normal(0, 4, (len(settings), 5000)).astype(np.float32)
    assert on_device(logits, settings) == [sample(logits[row], each, 7, row) for row, each in enumerate(settings)]


def test_what_the_device_cannot_settle_goes_to_the_host():
    logits = np.zeros((4, 5000), np.float32)
    logits[2, 9] = np.nan
    settings = [SamplingParams(top_p=0.9), SamplingParams(top_k=2000), SamplingParams(temperature=0), SamplingParams()]
    assert on_device(logits, settings) == [ON_HOST, ON_HOST, ON_HOST, int(uniform(7, 3) * 5000)]


def test_steps_that_are_planned_ahead_give_the_cpus_text(small):
    prompts = [tiny.TOKENS[:14], tiny.TOKENS[:3], tiny.TOKENS[:15]]
    params = [
        SamplingParams(seed=1, top_p=0.8, max_tokens=8, ignore_eos=True),
        SamplingParams(seed=2, frequency_penalty=1, logprobs=1, max_tokens=5, ignore_eos=True),
        SamplingParams(seed=3, prompt_logprobs=0, max_tokens=8, ignore_eos=True),
    ]
    with LLM(small, device="cpu", **EXACT) as cpu, LLM(small, device="cuda", dtype="float32") as gpu:
        third = cpu.generate(prompts[2:], params[2:])[0].outputs[0].token_ids[2]
        params[2] = params[2].model_copy(update={"stop_token_ids": (third,)})  # an end that no plan foresees
        expected, actual = ([each.outputs[0].token_ids for each in llm.generate(prompts, params)] for llm in (cpu, gpu))
    assert actual == expected
    assert [len(each) for each in actual] == [8, 5, 3]
