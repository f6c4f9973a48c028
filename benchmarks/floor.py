"""The floor: a roofline lower bound on the time of a step on this machine."""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from learner.model.files import get_model_directory
from learner.model.lora import MergedLinearWithLoRA
from learner.model.policy import resolve_device
from learner.model.prefix_tree import PrefixTree
from silent_exit.config.run import RunConfig
from silent_exit.episodes import Episode


@dataclass(frozen=True)
class Machine:
    flops: float
    bytes_per_second: float


def _measure_min_seconds(function: Callable[[], object]) -> float:
    """The minimum over 2.5 s of calls. Transient load would understate the hardware, and so overstate the floor."""
    times: list[float] = []
    while sum(times) < 2.5:
        start_time = time.perf_counter()
        function()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start_time)
    return min(times)


@torch.no_grad()
def measure_machine(dtype: str) -> Machine:
    """The peak rate of a large matmul, by torch's kernel or ours, and the bandwidth over 1 GB, or 4 GB on a GPU."""
    device = resolve_device()
    size = 2048 if device == "cpu" else 8192
    square = torch.randn(size, size).to(device, getattr(torch, dtype))
    packed = MergedLinearWithLoRA([square], [None], is_trainable=False).base[0]
    memory = torch.ones(size * 2**17, device=device)
    matmul_seconds = min(_measure_min_seconds(lambda: square @ square), _measure_min_seconds(lambda: packed(square)))
    return Machine(2 * size**3 / matmul_seconds, memory.nbytes / _measure_min_seconds(memory.sum))


def compute_floor_seconds(config: RunConfig, episodes: list[Episode], machine: Machine) -> tuple[float, float]:
    """The compute and memory bounds: each distinct prefix is computed once, and each decode step reads the weights."""
    model_config = json.loads(Path(get_model_directory(config.model, weights=False), "config.json").read_bytes())
    hidden_size, intermediate_size, layer_count = (
        model_config["hidden_size"],
        model_config["intermediate_size"],
        model_config["num_hidden_layers"],
    )
    kv_size = hidden_size * model_config["num_key_value_heads"] // model_config["num_attention_heads"]
    matrices = [(hidden_size, hidden_size)] * 2 + [(hidden_size, kv_size)] * 2 + [(hidden_size, intermediate_size)] * 3
    body_size = layer_count * sum(rows * columns for rows, columns in matrices)
    adapter_size = layer_count * config.lora.rank * sum(rows + columns for rows, columns in matrices)
    head_size = hidden_size * model_config["vocab_size"]

    tree, depths, logit_nodes = PrefixTree(), {}, set()
    for episode in episodes:
        path = tree.add(episode.tokens[: episode.sampled[-1]])
        depths |= {node: depth for depth, node in enumerate(path, 1)}
        logit_nodes |= {path[index - 1] for index in episode.sampled}
    # Two forward passes and a backward one, which costs twice as much where both factors need a gradient.
    frozen = body_size * len(tree) + head_size * len(logit_nodes)
    trained = adapter_size * len(tree) + 2 * hidden_size * layer_count * sum(depths.values())
    pass_count = max(len(episode.sampled) for episode in episodes) + 2
    item_size = getattr(torch, config.dtype).itemsize
    bytes_read = pass_count * (body_size + head_size) * item_size
    return 2 * (3 * frozen + 4 * trained) / machine.flops, bytes_read / machine.bytes_per_second
