"""Sampling on the device, beside the host's sampler and transformers' processors."""

import itertools

import numpy as np
import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor

from quantmesh import SamplingParams
from quantmesh_infer.engine.sampling.sampler import sample_row, sampler_settings, uniform
from quantmesh_kernels.draws import Adjustments, Draw
from quantmesh_kernels.gpu import sampling
from quantmesh_kernels.gpu.device import open_device

VOCABULARY = 2500
SETTINGS = [
    SamplingParams(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
    for temperature, top_k, top_p, min_p in itertools.product((0, 0.7, 1.3), (0, 40, 9999), (1, 0.9, 0.01), (0, 0.05))
]


def on_device(logits, draws):
    device = open_device("float32")
    read = sampling.sample(device, device.upload(logits), draws, device.empty(len(draws), dtype=torch.int64))
    device.mark()()
    return read()


def draws_for(settings):
    return [sampler_settings(params)._replace(noise=uniform(7, row)) for row, params in enumerate(settings)]


def random_logits(rows):
    return np.random.default_rng(0).normal(0, 4, (rows, VOCABULARY)).astype(np.float32)


@pytest.mark.parametrize("settings", [SETTINGS, *([setting] * 2 for setting in SETTINGS[::5])])
def test_the_device_picks_the_hosts_token(settings):
    logits = random_logits(len(settings))
    draws = draws_for(settings)
    assert on_device(logits, draws) == list(map(sample_row, logits, draws))


def test_a_nucleus_of_any_size_is_drawn_from_and_a_nan_is_reported():
    logits = np.zeros((5, VOCABULARY), np.float32)
    logits[3:, 9] = np.nan
    top_p = 2249.5 / VOCABULARY  # It lies between two tokens, so the order of a sum cannot move the nucleus's edge.
    settings = [SamplingParams(top_p=top_p), SamplingParams(top_k=2000), SamplingParams(), SamplingParams()]
    drawn = on_device(logits, draws_for([*settings, SamplingParams(temperature=0)]))
    assert [result.token for result in drawn[:3]] == [
        int(uniform(7, n) * size) for n, size in enumerate((2250, 2000, 2500))
    ]
    assert [result.is_finite for result in drawn] == [True, True, True, False, False]


def test_penalties_masks_and_log_probabilities_equal_torch():
    logits = random_logits(3)
    best = logits[1].argsort()[::-1].copy()
    allowed = np.ones(VOCABULARY, bool)
    allowed[best[4:40]] = False
    changes = Adjustments(
        best[:1],
        np.float32([-50]),
        best[1:3],
        3.0,
        best[3:4],
        np.float32([40]),
        np.packbits(allowed, bitorder="little"),
    )
    adjusted = RepetitionPenaltyLogitsProcessor(3.0)(torch.tensor(best[None, 1:3]), torch.tensor(logits[1:2]))[0]
    adjusted[best[[0, 3]]] -= torch.tensor([50, 40])
    token = int(adjusted.masked_fill(~torch.tensor(allowed), -torch.inf).argmax())
    assert token == best[40]

    draws = [Draw(), Draw(adjustments=changes, logprobs=3), Draw(logprobs=0, given_token=17)]
    expected = torch.tensor(logits).double().log_softmax(1).numpy()
    for plain, penalized, given in (on_device(logits, draws), list(map(sample_row, logits, draws))):
        assert (plain.token, plain.scores) == (logits[0].argmax(), None)
        assert (penalized.token, penalized.scores.likelier) == (token, 40)
        assert penalized.scores.top_tokens == best[:3].tolist()
        found = [penalized.scores.logprob, *penalized.scores.top_logprobs, given.scores.logprob]
        np.testing.assert_allclose(found, [*expected[1, [token, *best[:3]]], expected[2, 17]], atol=1e-5)


def test_a_mask_hides_no_nan():
    logits = random_logits(1)
    logits[0, 0] = np.nan
    nothing = np.empty(0, np.intp), np.empty(0, np.float32)
    allowed = np.packbits(np.arange(VOCABULARY) > 0, bitorder="little")
    draw = Draw(adjustments=Adjustments(*nothing, nothing[0], 1.0, *nothing, allowed))
    assert not on_device(logits, [draw])[0].is_finite
    assert not sample_row(logits[0], draw).is_finite
