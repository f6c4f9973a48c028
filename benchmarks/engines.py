"""The embedded engine beside vLLM on the `cpu` preset's episodes. Run it where vLLM is installed.

vLLM gets the adapter merged into the weights, which is its fastest way on a CPU. Ours does not, as in training.
"""

import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import peft
import torch
import transformers

from actors.orchestration.manifest import load_starting_adapter
from actors.rollout.generator import RolloutGenerator, resolve_backend
from actors.rollout.requests import build_training_requests
from learner.model.files import get_model_directory
from learner.weights import resolve_adapter_directory
from silent_exit.config.loading import load_run_layers, resolve_config


def measure_tokens_per_second(config, weights) -> float:
    config = config.with_backend(resolve_backend(config, "cpu"))
    rollout, tokens, seconds = RolloutGenerator(config, "cpu"), [], []
    for step in range(3):
        start_time = time.perf_counter()
        groups = list(rollout.generate(config, build_training_requests(config, step), weights, 0))
        seconds.append(time.perf_counter() - start_time)
        tokens.append(sum(len(episode.sampled) for group in groups for episode in group.episodes))
    return sum(tokens[1:]) / sum(seconds[1:])


def main() -> None:
    layers = [*load_run_layers("cpu"), {"probe.episodes": 0}]
    config = resolve_config(*layers)
    threads = torch.get_num_threads()
    # In a process of its own: as it starts, this vLLM searches every loaded module, and fails on Numba's.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        embedded_rate = executor.submit(measure_tokens_per_second, config, load_starting_adapter(config)).result()
    with tempfile.TemporaryDirectory() as merged_directory:
        base = transformers.AutoModelForCausalLM.from_pretrained(get_model_directory(config.model), dtype=torch.float32)
        peft.PeftModel.from_pretrained(
            base, resolve_adapter_directory(config.adapter).path
        ).merge_and_unload().save_pretrained(merged_directory)
        transformers.AutoTokenizer.from_pretrained(get_model_directory(config.model)).save_pretrained(merged_directory)
        os.environ["OMP_NUM_THREADS"] = str(threads)
        vllm_rate = measure_tokens_per_second(
            resolve_config(*layers, {"model": merged_directory, "full_finetune": True, "pool.engine": "vllm"}), None
        )
    print(f"threads: embedded {threads}, vLLM's {torch.get_num_threads()}")
    speedup = embedded_rate / vllm_rate
    print(f"embedded {embedded_rate:.0f} tokens/s, vLLM {vllm_rate:.0f} tokens/s: {speedup:.2f} times as fast")


if __name__ == "__main__":
    main()
