import numpy as np
import pytest
import torch
from scipy import stats

from actors.engines.embedded import EmbeddedEngine, SchedulerConfig, sample_tokens
from actors.engines.protocol import Request
from learner.batch import TrainingSample
from tests import models

STOP_TOKENS = frozenset([0])
PROMPT = [1, 2, 3, 4, 5, 6, 7, 8] * 6
LONG_DRAFTS, NO_DRAFTS = SchedulerConfig(64, 4096, 1e4), SchedulerConfig(64, 4096, 0)


def generate_completions(engine, prompts, temperature=1.0, max_tokens=30, stop_tokens=STOP_TOKENS):
    for episode, prompt in enumerate(prompts):
        engine.add_request(Request(episode, 0, prompt, [], 100 + episode, max_tokens, temperature, stop_tokens))
    finished, pass_count = [], 0
    while len(finished) < len(prompts):
        finished, pass_count = finished + engine.step(), pass_count + 1
    return sorted(finished, key=lambda completion: completion.episode), pass_count


@torch.no_grad()
def sample_sequentially(model, prompt, seed, temperature, max_tokens=30):
    tokens = list(prompt)
    for uniform in np.random.default_rng(seed).random(max_tokens):
        logits = model(input_ids=torch.tensor([tokens])).logits[0, -1].double() / temperature
        tokens.append(int((logits.softmax(-1).cumsum(0) <= uniform).sum()))
        if tokens[-1] in STOP_TOKENS:
            break
    return tokens[len(prompt) :]


def assert_matches_sequential_sampling(engine, model):
    prompts = [PROMPT] * 4
    for _ in range(2):
        completions, _ = generate_completions(engine, prompts, 0.5, 12)
        for prompt, completion in zip(prompts, completions, strict=True):
            assert completion.tokens == sample_sequentially(model, prompt, 100 + completion.episode, 0.5, 12)
            assert completion.truncated == (completion.tokens[-1] not in STOP_TOKENS)
        prompts = [prompt + finished.tokens + [9, 9] for prompt, finished in zip(prompts, completions, strict=True)]


@pytest.mark.parametrize("scheduler_config", [LONG_DRAFTS, NO_DRAFTS, SchedulerConfig(64, 10, 40)])
@pytest.mark.parametrize("architecture", models.ARCHITECTURES)
def test_sampling_matches_sequential_sampling_over_two_turns(architecture, scheduler_config):
    model = models.build_random_model(architecture)
    assert_matches_sequential_sampling(
        EmbeddedEngine(models.build_policy(model, is_trainable=False), scheduler_config), model
    )


def test_drafts_save_forward_passes_on_repetitive_text_and_change_no_token():
    policy = models.build_policy(models.build_random_model(), is_trainable=False)
    plain, plain_pass_count = generate_completions(EmbeddedEngine(policy, NO_DRAFTS), [PROMPT], 0.05, 200, frozenset())
    drafted, drafted_pass_count = generate_completions(
        EmbeddedEngine(policy, LONG_DRAFTS), [PROMPT], 0.05, 200, frozenset()
    )
    assert drafted[0].tokens == plain[0].tokens
    assert drafted_pass_count < plain_pass_count == 200


@pytest.mark.parametrize("temperature", [1.0, 0.7])
def test_sampler_and_learner_agree_regardless_of_generation_config(temperature):
    model = models.build_random_model()
    model.generation_config.update(do_sample=True, top_k=2, repetition_penalty=1.5)
    completions, _ = generate_completions(EmbeddedEngine(models.build_policy(model)), [PROMPT] * 8, temperature)
    samples = [
        TrainingSample(
            PROMPT + completion.tokens,
            list(range(len(PROMPT), len(PROMPT) + len(completion.tokens))),
            completion.logprobs,
            0.0,
        )
        for completion in completions
    ]
    assert (
        models.compute_padded_logprobs(model, samples, temperature) - models.get_token_targets(samples)[0]
    ).abs().max() < 1e-4
    assert len({tuple(completion.tokens) for completion in completions}) == 8


def test_loading_weights_clears_the_prefix_cache():
    policy = models.build_policy(models.build_random_model(), is_trainable=False)
    engine, weights = EmbeddedEngine(policy), models.build_random_adapter(policy)
    before, _ = generate_completions(engine, [PROMPT])
    engine.load_weights(weights)
    after, _ = generate_completions(engine, [PROMPT])
    fresh = EmbeddedEngine(models.build_policy(models.build_random_model(), is_trainable=False))
    fresh.load_weights(weights)
    assert after == generate_completions(fresh, [PROMPT])[0] != before


def test_samples_follow_the_distribution_and_exclude_zero_probability_tokens():
    logits = torch.randn(1, 1536, generator=torch.Generator().manual_seed(0))
    logits[0, ::3] = -torch.inf
    uniforms = np.concatenate([np.random.default_rng(0).random(50_000), [0.0, 1 - 2**-53]])
    tokens, logprobs = sample_tokens(logits, np.zeros(len(uniforms), int), uniforms, 1.0)
    possible, expected = logits[0].isfinite().numpy(), logits[0].double().softmax(-1).numpy()
    counts = np.bincount(tokens, minlength=1536)
    assert counts[~possible].sum() == 0
    assert stats.chisquare(counts[possible], expected[possible] * len(uniforms)).pvalue > 0.01
    assert np.allclose(logprobs, np.log(expected[tokens]), atol=1e-5)
