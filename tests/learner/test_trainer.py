"""Real DeepSpeed on one and two ranks, against plain AdamW on the padded batch."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
import torch

from learner.loss import compute_grpo_loss
from learner.model.policy import to_tensor
from learner.model.tiny import get_tiny_model_directory
from learner.weights import read_adapter
from silent_exit.config.run import OptimizationConfig
from silent_exit.records.storage import Location
from tests import models
from tests.commands import ROOT
from tests.learner import run_rank


@pytest.fixture(scope="module")
def results_directory(tmp_path_factory):
    results_directory = tmp_path_factory.mktemp("update")
    model = models.build_random_model()
    shutil.copytree(get_tiny_model_directory(), results_directory / "model")  # for a tokenizer
    model.save_pretrained(results_directory / "model")
    models.load_with_peft(model, models.build_random_adapter(models.build_policy(model)), results_directory / "start")
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.learner.run_rank", results_directory, str(rank), str(world_size)],
            cwd=ROOT,
            env=os.environ | {"OMP_NUM_THREADS": "1", "DS_ACCELERATOR": "cpu"},
        )
        for rank, world_size in ((0, 1), (0, 2), (1, 2))
    ]
    try:
        assert [process.wait(300) for process in processes] == [0, 0, 0]
    finally:
        for process in processes:
            process.kill()
    return results_directory


def read_results(directory, prefix):
    matching = {
        f"{name} on {file.stem}": values
        for file in sorted(directory.glob("results-*.npz"))
        for name, values in np.load(file).items()
        if name.startswith(prefix)
    }
    assert matching
    return matching


@pytest.mark.parametrize("full_finetune", [False, True])
def test_every_split_over_micro_batches_ranks_and_zero_stages_gives_plain_adamws_update(
    results_directory, full_finetune, tmp_path
):
    model = models.build_random_model()
    if not full_finetune:
        model = models.load_with_peft(model, read_adapter(Location(str(results_directory / "start"))), tmp_path)
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    before, norms = torch.nn.utils.parameters_to_vector(trainable).detach(), []
    optimizer = torch.optim.AdamW(trainable, run_rank.LEARNING_RATE, weight_decay=0.01)
    for step in range(2):
        samples = run_rank.build_batch(step)
        logprobs = models.compute_padded_logprobs(model, samples)
        (
            compute_grpo_loss(logprobs, *models.get_token_targets(samples), OptimizationConfig())
            / (len(logprobs) + run_rank.ZERO_VARIANCE_TOKEN_COUNT)
        ).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(trainable, run_rank.MAX_GRAD_NORM).item())
        optimizer.step()
        optimizer.zero_grad()
    expected = torch.nn.utils.parameters_to_vector(trainable).detach()

    assert min(norms) > run_rank.MAX_GRAD_NORM
    # With active_ranks=1 the second rank gets only empty micro-batches.
    assert len(read_results(results_directory, f"split full_finetune={full_finetune}")) == 3 * (2 + 3 + 3)
    for name, values in read_results(results_directory, f"split full_finetune={full_finetune}").items():
        assert (torch.from_numpy(values) - expected).norm() < 2e-3 * (expected - before).norm(), name
    for name, values in read_results(results_directory, f"norms full_finetune={full_finetune}").items():
        assert values.tolist() == pytest.approx(norms, rel=1e-3), name


@pytest.mark.parametrize("case", ["0 offsets=[1]", "0 offsets=[0, 0, 1]", "1 offsets=[1]"])
def test_every_rank_stops_before_the_update_if_the_sampler_disagrees(results_directory, case):
    outcomes = read_results(results_directory, f"disagreement max_staleness={case}")
    assert [outcome.tolist() for outcome in outcomes.values()] == [[True, False]] * 3


def test_stale_samples_may_disagree_after_the_first_update(results_directory):
    outcomes = read_results(results_directory, "disagreement max_staleness=1 offsets=[0, 1]")
    assert [outcome.tolist() for outcome in outcomes.values()] == [[False, True]] * 3


def test_a_resumed_learner_exactly_matches_an_uninterrupted_one(results_directory):
    uninterrupted = read_results(results_directory, "uninterrupted")
    for name, values in read_results(results_directory, "resumed").items():
        assert np.array_equal(values, uninterrupted[name.replace("resumed", "uninterrupted")]), name


@pytest.mark.parametrize("full_finetune", [False, True])
def test_a_thousand_tiny_updates_accumulate_in_bfloat16(results_directory, full_finetune):
    before, after = (
        to_tensor(*read_results(results_directory, f"tiny {when} full_finetune={full_finetune}").values()).float()
        for when in ("before", "after")
    )
    large = before.abs() > 0.05  # here one update is under 0.01 bfloat16 ULP
    assert (after - before)[large].abs().mean() > 5e-4
    state = safetensors.numpy.load_file(results_directory / f"tiny-{full_finetune}" / "optimiser-0.safetensors")
    assert {array.dtype for array in state.values()} == {np.dtype("float32")}
