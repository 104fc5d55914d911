"""A rollout whose context leaves its prompt reads exactly what a plain pass reads."""

import numpy as np
import pytest
import torch

from probekit.engine.loading import load_model
from probekit.engine.programs import Request, in_context
from probekit.engine.sampler import Sampler
from probekit.engine.scheduler import Job, run_jobs
from probekit.sampling.settings import ModelSettings
from tests import tiny


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt_oss", "gemma4_text", "lfm2"])
def test_contexts_that_extend_and_rewrite_the_prompt(kind):
    model = tiny.random_model(kind)
    random = np.random.default_rng(0)

    def tokens(count):
        return random.integers(50, 5000, count).tolist()

    def last_state():
        return (yield Request([7], keep=[0])).hidden[0, 1:]

    def episode(prompt, contexts):
        found = []
        for context in contexts:
            found.append((yield from in_context(last_state(), prompt, context)))
        return found

    jobs, expected = [], []
    for prompt in (tokens(40), tokens(25)):
        grown = prompt + tokens(300)
        turns = [
            [prompt + tokens(3), prompt[:10] + tokens(50), tokens(5)],
            [grown, grown + tokens(45), grown[:-20] + tokens(2)],
        ]
        jobs.append(Job(prompt, (), [episode(prompt, contexts) for contexts in turns], 8))
        expected += [[tiny.plain_pass(model, [*c, 7])[:, -1] for c in own] for own in turns]
    _, found = run_jobs(load_model(ModelSettings(), model), jobs, 64, sampler=Sampler())
    assert tiny.relative(np.array(found), np.array(expected)) < 1e-4
    assert tiny.relative(np.array(found)[:, ::-1], np.array(expected)) > 0.1


@pytest.mark.parametrize(("top_p", "top_k"), [(0.9, None), (0.3, None), (None, 5), (0.8, 40)])
def test_top_p_and_top_k_cut_as_transformers_does(top_p, top_k):
    from transformers import TopKLogitsWarper, TopPLogitsWarper

    torch.manual_seed(0)
    logits = torch.randn(6, 3000) * torch.tensor([0.1, 0.5, 1, 2, 4, 8])[:, None]
    scores = logits / 0.6
    if top_k:
        scores = TopKLogitsWarper(top_k)(None, scores)
    if top_p:
        scores = TopPLogitsWarper(top_p)(None, scores)
    sampler = Sampler(0.6, top_p, top_k)
    weights = sampler.weights(logits)
    assert torch.equal(weights > 0, scores.isfinite())
    assert torch.allclose(weights / weights.sum(1, keepdim=True), scores.softmax(1), atol=1e-6)
    for uniform in (0.0, 0.5, 1.0):
        assert scores[range(6), sampler.sample(logits, [uniform] * 6)].isfinite().all()
