"""The trainable module of a run: an adapter on the shared base model, or a full model."""

import tempfile

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoTokenizer

from learner.batch import TrainingSample
from learner.model.files import get_model_directory
from learner.model.policy import Policy, to_array, to_tensor
from learner.weights import Weights, write_adapter
from silent_exit.config.run import RunConfig
from silent_exit.episodes import derive_seed
from silent_exit.records.checkpoints import copy_weights
from silent_exit.records.storage import Location


class LoraModel(nn.Module):
    """One flat float32 parameter, so that the optimiser, a broadcast and a checkpoint each handle a single tensor."""

    def __init__(self, base: Policy, config: RunConfig, adapter: Weights | None) -> None:
        super().__init__()
        initial = base.initialize_adapter(config.lora, derive_seed("adapter", config.seed), adapter)
        self._base, self._config, self._shapes = base, config, initial.shapes
        self.values = nn.Parameter(to_tensor(initial.values).to(base.device))

    def forward(self, samples: list[TrainingSample]) -> Tensor:
        self._base.set_adapter(self.values, self._config.lora)
        return self._base.compute_logprobs(samples, self._config.sampling.temperature)

    def get_weights(self) -> Weights:
        return Weights(self._shapes, to_array(self.values).copy(), self._config.lora)

    def save_pretrained(self, output_directory: Location) -> None:
        write_adapter(output_directory, self.get_weights(), self._config.model)


class FullFinetuneModel(nn.Module):
    """In bfloat16, DeepSpeed keeps the float32 master weights that the optimiser updates."""

    def __init__(self, config: RunConfig, device: str, checkpoint: Location | None) -> None:
        super().__init__()
        self._config = config
        with tempfile.TemporaryDirectory() as temporary_directory:
            model_directory = checkpoint.path if checkpoint else get_model_directory(config.model)
            if checkpoint and checkpoint.remote:
                copy_weights(checkpoint, Location(model_directory := temporary_directory))
            self._policy = Policy.load(model_directory, config.dtype, device, is_trainable=True, frozen=False)
        self.model = self._policy.model

    def forward(self, samples: list[TrainingSample]) -> Tensor:
        return self._policy.compute_logprobs(samples, self._config.sampling.temperature)

    def get_weights(self) -> Weights:
        parameters = dict(self.model.named_parameters())
        values = np.concatenate([to_array(parameter).ravel() for parameter in parameters.values()])
        return Weights({name: tuple(parameter.shape) for name, parameter in parameters.items()}, values, None)

    @torch.no_grad()
    def save_pretrained(self, output_directory: Location) -> None:
        # ZeRO makes every parameter a view of one buffer, which save_pretrained would treat as tied weights.
        tensors = {name: parameter.to("cpu", copy=True) for name, parameter in self.model.named_parameters()}
        with tempfile.TemporaryDirectory() as temporary_directory:
            self.model.save_pretrained(temporary_directory, state_dict=tensors, max_shard_size="4GB")  # type: ignore[operator]
            AutoTokenizer.from_pretrained(get_model_directory(self._config.model, weights=False)).save_pretrained(
                temporary_directory
            )
            Location(temporary_directory).copy_to(output_directory)
