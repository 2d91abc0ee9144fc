import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from quantmesh import QuantmeshError, SamplingParams
from quantmesh_infer.engine.sampling.sampler import check_finite, sample_row, sampler_settings, uniform

LOGITS = np.random.default_rng(0).normal(0, 1.5, 700).astype(np.float32)


def sample(logits, params, seed, position):
    drawn = sample_row(logits, sampler_settings(params)._replace(noise=uniform(seed, position)))
    check_finite(drawn.is_finite)
    return drawn.token


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p"),
    [
        (0.5, 0, 1, 0),
        (2, 0, 0.9, 0),
        (1.3, 20, 0.6, 0),
        (2, 0, 1, 0.3),
        pytest.param(1, 0, 1, 0, marks=pytest.mark.slow),
        pytest.param(1, 7, 1, 0, marks=pytest.mark.slow),
        pytest.param(0.7, 0, 0.5, 0, marks=pytest.mark.slow),
    ],
)
def test_tokens_follow_the_distribution_that_transformers_gives(temperature, top_k, top_p, min_p):
    scores = torch.tensor(LOGITS)[None]
    for warper in (
        TemperatureLogitsWarper(float(temperature)),
        MinPLogitsWarper(min_p),
        TopKLogitsWarper(top_k or 700),
        TopPLogitsWarper(top_p),
    ):
        scores = warper(None, scores)
    expected = scores[0].double().softmax(0).numpy() * 20_000
    params = SamplingParams(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
    counts = np.bincount([sample(LOGITS, params, n // 100, n % 100) for n in range(20_000)], minlength=700)
    assert not counts[expected == 0].any()
    assert (np.abs(counts - expected) <= 5 * np.sqrt(expected) + 2).all()


@pytest.mark.parametrize("settings", [{"temperature": 0}, {"temperature": 1e-300}, {"top_k": 1}, {"top_p": 1e-9}])
def test_the_limits_of_each_setting_are_greedy(settings):
    assert {sample(LOGITS, SamplingParams(**settings), seed, 0) for seed in range(20)} == {LOGITS.argmax()}


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_finite_are_never_sampled(bad, temperature):
    with pytest.raises(QuantmeshError, match="not finite"):
        sample(np.append(LOGITS, np.float32(bad)), SamplingParams(temperature=temperature), 0, 0)
