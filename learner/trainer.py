"""One rank of the GRPO learner. This is the only module that uses DeepSpeed."""

import dataclasses
import datetime
import gc
import math
import os
from typing import Any

import deepspeed
import safetensors.numpy
import torch
import torch.distributed as dist

from learner.batch import TrainingSample, UpdateMetrics
from learner.logprob_gap import check_logprob_gap
from learner.loss import compute_grpo_loss
from learner.model.files import get_model_directory
from learner.model.policy import Policy, to_array, to_tensor
from learner.trainable import FullFinetuneModel, LoraModel
from learner.weights import Weights, read_adapter, write_tensors
from silent_exit.config.run import RunConfig
from silent_exit.errors import ExecutionError
from silent_exit.records.checkpoints import OPTIMIZER_FILE_PREFIX
from silent_exit.records.storage import Location

# ZeRO-2 needs the same number of backward calls on every rank, and every stage needs one. This batch has zero weight.
_PADDING_BATCH = [TrainingSample(tokens=[0, 0], sampled=[1], logprobs=[0.0], advantage=0.0)]


def init_process_group(rank: int, world_size: int, init_method: str, device: str) -> None:
    """Initialise the process group. Ray exposes one GPU to each rank, so LOCAL_RANK is 0."""
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(world_size), LOCAL_RANK="0")
    if device == "cpu":
        # Otherwise DeepSpeed compiles this op at startup, and fails on a machine without a compiler.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    backend = "nccl" if device == "cuda" else "gloo"
    # The coordinator enforces pool.timeout, so torch's timeout is set too long to trigger.
    dist.init_process_group(backend, init_method, datetime.timedelta(days=1), world_size=world_size, rank=rank)
    deepspeed.init_distributed(backend, auto_mpi_discovery=False)


class Trainer:
    """One run's weights and optimiser on this rank. Every rank must make the same calls in the same order."""

    def __init__(self, module: LoraModel | FullFinetuneModel, config: RunConfig) -> None:
        self.module, self._config = module, config
        self._device = next(module.parameters()).device
        self._optimizer = torch.optim.AdamW(
            module.parameters(), config.learning.rate, weight_decay=config.learning.weight_decay, fused=True
        )
        self._optimizer.register_step_pre_hook(self._normalize_and_clip)
        is_bfloat16 = next(module.parameters()).dtype == torch.bfloat16
        # Stage 0 keeps no float32 master weights.
        self._zero_stage = max(config.pool.zero, int(is_bfloat16))
        deepspeed_config = {
            "train_micro_batch_size_per_gpu": 1,
            "managed_gradient_accumulation": False,
            "gradient_clipping": 1e30,  # `_normalize_and_clip` clips; DeepSpeed rejects 0 in bfloat16
            "zero_optimization": {"stage": self._zero_stage, "reduce_bucket_size": 50_000_000},
            "bf16": {"enabled": is_bfloat16},
            "data_types": {"grad_accum_dtype": "fp32"},
            "communication_data_type": "fp32",
        }
        self._engine, *_ = deepspeed.initialize(model=module, optimizer=self._optimizer, config=deepspeed_config)
        self._previous_weights: Weights | None = None
        self._has_updated = False
        self._reset_step_state()

    def _reset_step_state(self) -> None:
        self._sums = torch.zeros(3, dtype=torch.float64, device=self._device)  # loss, gap, tokens
        self._token_count, self._grad_norm, self._has_gradient = 1, math.nan, False

    def forward_backward(self, samples: list[TrainingSample]) -> None:
        """Accumulate a micro-batch's gradient. `samples` is empty if this rank has none in a round."""
        logprobs = self._engine(samples or _PADDING_BATCH)
        self._engine.backward(self._compute_loss(logprobs, samples) if samples else 0 * logprobs.sum())
        self._has_gradient = True

    @torch.no_grad()
    def compute_logprob_gap(self, samples: list[TrainingSample]) -> None:
        """Add `samples` to `logprob_gap`, without computing a gradient."""
        if samples:
            self._compute_loss(self.module(samples), samples)

    def _compute_loss(self, logprobs: torch.Tensor, samples: list[TrainingSample]) -> torch.Tensor:
        sampler_logprobs = logprobs.new_tensor([logprob for sample in samples for logprob in sample.logprobs])
        advantages = logprobs.new_tensor([sample.advantage for sample in samples for _ in sample.sampled])
        loss = compute_grpo_loss(logprobs, sampler_logprobs, advantages, self._config.learning)
        self._sums += torch.stack(
            [loss, (logprobs - sampler_logprobs).abs().sum(), loss.new_tensor(len(sampler_logprobs))]
        ).detach()
        return loss

    def step(self, token_count: int) -> UpdateMetrics:
        """Apply the update. `token_count` is the batch's sampled tokens, including zero-variance groups."""
        if not self._has_gradient:
            self.forward_backward([])
        dist.all_reduce(self._sums)
        loss, gap_sum, compared_count = self._sums.tolist()
        # After the first update, stale samples come from other weights than the learner's.
        if compared_count and not (self._config.learning.max_staleness and self._has_updated):
            check_logprob_gap(self._config, gap_sum / compared_count, int(compared_count))
        if self._config.learning.max_staleness and dist.get_rank() == 0:
            self._previous_weights = self.module.get_weights()
        self._token_count = max(token_count, 1)
        self._engine.step()
        self._has_updated = True
        update = UpdateMetrics(
            loss / self._token_count, self._grad_norm, gap_sum / compared_count if compared_count else None
        )
        self._reset_step_state()
        if not math.isfinite(update.grad_norm):
            raise ExecutionError(
                f"The gradient is not finite (grad_norm={update.grad_norm}). Start a new run with a learning.rate "
                f"below {self._config.learning.rate:g}, or with --dtype float32."
            )
        return update

    def _normalize_and_clip(self, *_: Any) -> None:
        """Micro-batches arrive before the batch's token count is known, so the gradient is divided by it here."""
        gradients = [parameter.grad for parameter in self._get_optimizer_parameters() if parameter.grad is not None]
        squared_norm = torch.stack([torch.linalg.vector_norm(gradient) for gradient in gradients]).square().sum()
        if self._zero_stage:
            dist.all_reduce(squared_norm)  # each rank holds one partition
        scale = dist.get_world_size() / self._token_count  # DeepSpeed averaged over the ranks
        self._grad_norm = squared_norm.sqrt().item() * scale
        torch._foreach_mul_(gradients, scale * min(1.0, self._config.learning.clip / (self._grad_norm + 1e-6)))

    def _get_optimizer_parameters(self) -> list[torch.Tensor]:
        """Under ZeRO, DeepSpeed has replaced the parameters with this rank's float32 partition."""
        return [parameter for group in self._optimizer.param_groups for parameter in group["params"]]

    def get_weights(self, previous: bool = False) -> Weights:
        """The current weights or, with `previous`, those before the last update."""
        return self._previous_weights if previous and self._previous_weights else self.module.get_weights()

    def _get_state_file(self, checkpoint: Location) -> Location:
        return checkpoint / f"{OPTIMIZER_FILE_PREFIX}{dist.get_rank() if self._zero_stage else 0}.safetensors"

    def save(self, checkpoint: Location) -> None:
        """Rank 0 writes the weights in PEFT's or transformers' format. Each rank writes its optimiser partition."""
        if dist.get_rank() == 0:
            self.module.save_pretrained(checkpoint)
        elif not self._zero_stage:
            return
        state = {"behind": self._previous_weights.values} if self._previous_weights else {}
        for index, parameter in enumerate(self._get_optimizer_parameters()):
            parameter_state = self._optimizer.state[parameter] | ({"weights": parameter} if self._zero_stage else {})
            state |= {f"{index}.{name}": to_array(tensor) for name, tensor in parameter_state.items()}
        write_tensors(self._get_state_file(checkpoint), state)

    def restore(self, checkpoint: Location) -> None:
        state = safetensors.numpy.load(self._get_state_file(checkpoint).read_bytes())
        self._has_updated = True
        if "behind" in state:
            self._previous_weights = dataclasses.replace(self.module.get_weights(), values=state["behind"])
        for index, parameter in enumerate(self._get_optimizer_parameters()):
            if self._zero_stage:
                parameter.data.copy_(to_tensor(state[f"{index}.weights"]))
            self._optimizer.state[parameter] = {
                name: to_tensor(state[f"{index}.{name}"]).to(self._device) for name in ("step", "exp_avg", "exp_avg_sq")
            }

    def close(self) -> None:
        self._engine.destroy()


class Learner:
    """The runs that this rank trains. With adapters they share one base model, loaded once."""

    def __init__(self, config: RunConfig, device: str) -> None:
        self._device = device
        self._base = None
        if not config.full_finetune:
            self._base = Policy.load(get_model_directory(config.model), config.dtype, device, is_trainable=True)
        self.runs: dict[str, Trainer] = {}

    def open(self, name: str, config: RunConfig, adapter: Weights | None, checkpoint: Location | None) -> None:
        self.close(name)
        module: LoraModel | FullFinetuneModel
        if self._base is None:
            module = FullFinetuneModel(config, self._device, checkpoint)
        else:
            module = LoraModel(self._base, config, read_adapter(checkpoint) if checkpoint else adapter)
        self.runs[name] = Trainer(module, config)
        if checkpoint:
            try:
                self.runs[name].restore(checkpoint)
            except (FileNotFoundError, KeyError, safetensors.SafetensorError) as error:
                raise ExecutionError(f"The checkpoint {checkpoint} is corrupt: {error}") from None

    def close(self, name: str) -> None:
        if name in self.runs:
            self.runs.pop(name).close()
            gc.collect()  # DeepSpeed's engine has reference cycles
