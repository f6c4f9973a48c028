"""One DeepSpeed rank that runs every update of test_trainer.py, and saves the resulting weights."""

import dataclasses
import itertools
import math
import sys

import numpy as np
import torch

from learner import logprob_gap
from learner.batch import TrainingSample
from learner.weights import read_adapter
from silent_exit.config.loading import resolve_config
from silent_exit.errors import ExecutionError
from silent_exit.records.storage import Location
from tests import models

LEARNING_RATE, MAX_GRAD_NORM = 1e-2, 0.05
ZERO_VARIANCE_TOKEN_COUNT = 11


def build_batch(step):
    return models.build_branching_samples(seed=step, prompt_length=6)


def build_config(directory, **overrides):
    defaults = {"model": f"{directory}/model", "dtype": "float32", "lora": models.LORA.model_dump()}
    return resolve_config(defaults, {"learning.rate": LEARNING_RATE, "learning.clip": MAX_GRAD_NORM}, overrides)


def check_disagreement(directory, learner, start_adapter, rank, results):
    """Record whether each update is rejected, and whether it changed the weights. Only rank 0 gets samples."""
    for max_staleness, offsets in ((0, [1]), (0, [0, 0, 1]), (1, [1]), (1, [0, 1])):
        learner.open("run", build_config(directory, **{"learning.max_staleness": max_staleness}), start_adapter, None)
        training = learner.runs["run"]
        for offset in offsets:
            sample, before, rejected = build_batch(0)[0], training.get_weights().values, False
            logprobs = (training.module([sample]).detach() - offset).tolist()
            training.forward_backward([] if rank else [dataclasses.replace(sample, logprobs=logprobs)])
            try:
                training.step(len(logprobs))
            except ExecutionError as error:
                rejected = "logprob_gap=1 " in str(error)
        changed = not np.array_equal(training.get_weights().values, before)
        results[f"disagreement max_staleness={max_staleness} offsets={offsets}"] = [rejected, changed]


def main(directory, rank, world_size):
    from learner.trainer import Learner, init_process_group

    init_process_group(rank, world_size, f"file://{directory}/rendezvous-{world_size}", "cpu")
    start_adapter, results = read_adapter(Location(f"{directory}/start")), {}

    def run_update(training, step, micro_batch_count, active_rank_count=world_size):
        samples = build_batch(step)
        micro_batches = [samples[index::micro_batch_count] for index in range(micro_batch_count)]
        for round_start in range(0, micro_batch_count, active_rank_count):
            training.forward_backward(
                micro_batches[round_start + rank]
                if rank < active_rank_count and round_start + rank < micro_batch_count
                else []
            )
        return training.step(sum(len(sample.sampled) for sample in samples) + ZERO_VARIANCE_TOKEN_COUNT)

    check_disagreement(directory, Learner(build_config(directory), "cpu"), start_adapter, rank, results)
    # The remaining batches have random sampler log-probabilities, so that ratios and the trust mask matter.
    logprob_gap.get_max_logprob_gap = lambda *_: math.inf

    for full_finetune, zero_stage in itertools.product((False, True), (0, 1, 2)):
        config = build_config(directory, full_finetune=full_finetune, **{"pool.zero": zero_stage})
        learner = Learner(config, "cpu")
        for micro_batch_count, active_rank_count in ((1, world_size), (5, world_size), (5, 1)):
            learner.open("run", config, start_adapter, None)
            updates = [run_update(learner.runs["run"], step, micro_batch_count, active_rank_count) for step in range(2)]
            case = f"full_finetune={full_finetune} zero={zero_stage} "
            case += f"micro_batches={micro_batch_count} active_ranks={active_rank_count}"
            results[f"split {case}"] = learner.runs["run"].get_weights().values
            results[f"norms {case}"] = [metrics.grad_norm for metrics in updates]

        for dtype in ("float32", "bfloat16"):
            config = build_config(directory, full_finetune=full_finetune, dtype=dtype, **{"pool.zero": zero_stage})
            learner = Learner(config, "cpu")
            checkpoint = Location(f"{directory}/saved-{world_size}-{full_finetune}-{zero_stage}-{dtype}")
            learner.open("uninterrupted", config, start_adapter, None)
            run_update(learner.runs["uninterrupted"], 0, 2)
            learner.runs["uninterrupted"].save(checkpoint)
            torch.distributed.barrier()
            learner.open("resumed", config, None, checkpoint)
            for name, training in learner.runs.items():
                run_update(training, 1, 2)
                training.step(1)  # only zero-variance groups
                results[f"{name} full_finetune={full_finetune} zero={zero_stage} {dtype}"] = (
                    training.get_weights().values
                )

    for full_finetune in (False, True) if world_size == 1 else ():
        config = build_config(directory, full_finetune=full_finetune, dtype="bfloat16", **{"learning.rate": 1e-6})
        learner = Learner(config, "cpu")
        learner.open("run", config, start_adapter, None)
        training = learner.runs["run"]
        results[f"tiny before full_finetune={full_finetune}"] = training.get_weights().values
        for _ in range(1000):
            training.forward_backward([TrainingSample([1, 2, 3], [1, 2], [-4.0, -4.0], 1.0)])
            training.step(2)
        results[f"tiny after full_finetune={full_finetune}"] = training.get_weights().values
        training.save(Location(f"{directory}/tiny-{full_finetune}"))
    np.savez(f"{directory}/results-{world_size}-{rank}.npz", **results)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
