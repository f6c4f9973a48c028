"""A language model with trainable weights, run over prefix trees."""

import json
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from learner.batch import TrainingSample
from learner.loss import compute_token_logprobs
from learner.model import attention
from learner.model.architecture import check_architecture, check_model_config, get_length_limit
from learner.model.architecture_probe import probe_architecture
from learner.model.module_replacement import replace_modules
from learner.model.prefix_tree import PrefixTree
from learner.weights import Shapes, Weights, build_adapter_shapes, check_adapter_shapes
from silent_exit.config.run import LoraConfig
from silent_exit.errors import InvalidInputError


def resolve_device(setting: str = "auto") -> str:
    """Resolve the `pool.device` setting for this process."""
    if setting == "cuda" and not torch.cuda.is_available():
        raise InvalidInputError("pool.device=cuda, but torch finds no GPU on this machine.")
    return "cuda" if setting != "cpu" and torch.cuda.is_available() else "cpu"


def select_dtype(device: str) -> str:
    """bfloat16 if the hardware supports it natively. Emulated, it is many times slower than float32."""
    if device == "cuda":
        return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float32"
    return "bfloat16" if torch.cpu._is_avx512_bf16_supported() else "float32"


def to_array(tensor: Tensor) -> np.ndarray:
    tensor = tensor.detach().cpu()
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def to_tensor(array: np.ndarray) -> Tensor:
    """Copy `array`, since arrays from Ray's object store are read-only."""
    tensor = torch.from_numpy(array.copy())
    return tensor.view(torch.bfloat16) if tensor.dtype == torch.int16 else tensor


class Policy:
    """A frozen base model that any number of adapters share or, with `frozen=False`, a fully fine-tuned model."""

    def __init__(self, model: nn.Module, *, is_trainable: bool, frozen: bool = True) -> None:
        self.model = model.eval()  # dropout would make the learner differ from the sampler
        parameter = next(model.parameters())
        self.device, self.dtype = parameter.device, parameter.dtype
        model.requires_grad_(is_trainable and not frozen)
        config = model.config.get_text_config().to_dict()  # type: ignore[operator,union-attr]
        check_model_config(config)  # with the defaults that config.json leaves out
        probe_architecture(model, config)
        self._length_limit = get_length_limit(config)
        expected = self._compute_reference_logits()
        self._lora_targets = replace_modules(model, self._compute_reference_logits, is_trainable) if frozen else []
        self._pads_length = self.device.type == "cpu" and all(
            target.merged.uses_torch_matmul for target in self._lora_targets
        )
        model.set_attn_implementation(attention.IMPLEMENTATION)  # type: ignore[operator]
        self._check_logits(expected)

    @classmethod
    def load(cls, model_directory: str, dtype: str, device: str, *, is_trainable: bool, frozen: bool = True) -> Policy:
        check_architecture(model_directory)
        model_type = json.loads(Path(model_directory, "config.json").read_bytes()).get("model_type")
        if model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
            raise InvalidInputError(
                f"transformers has no causal language model for model_type={model_type}, in {model_directory}."
            )
        model = AutoModelForCausalLM.from_pretrained(model_directory, dtype=getattr(torch, dtype))
        return cls(model.to(device), is_trainable=is_trainable, frozen=frozen)

    # Two sequences that branch after a shared prefix.
    _CHECK_SEQUENCES = ([11, 12, 13, 14, 15, 16], [11, 12, 17, 18, 19, 20])

    @torch.no_grad()
    def _compute_reference_logits(self) -> Tensor:
        input_ids = torch.tensor(self._CHECK_SEQUENCES[1:], device=self.device)
        return self.model(input_ids=input_ids, use_cache=False).logits[0]

    @torch.no_grad()
    def _check_logits(self, expected: Tensor) -> None:
        """Compare with transformers' logits, now that the model's modules and attention have been replaced."""
        tree = PrefixTree()
        paths = [tree.add(tokens) for tokens in self._CHECK_SEQUENCES]
        try:
            actual = self.compute_logits(tree, paths, paths[1])
            gap = (actual.float().log_softmax(-1) - expected.float().log_softmax(-1)).abs().mean().item()
        except (TypeError, AttributeError, RuntimeError) as error:
            raise InvalidInputError(f"{type(self.model).__name__} cannot run on a prefix tree: {error}") from error
        if not gap < (1e-3 if self.dtype == torch.float32 else 0.25):
            raise InvalidInputError(
                f"The log-probabilities of {type(self.model).__name__} on a prefix tree differ from transformers' by "
                f"{gap:.3g} on average. Use a model with plain causal attention, such as Llama or Qwen3."
            )

    def get_adapter_shapes(self, rank: int) -> Shapes:
        layer_sizes = {
            name: (target.merged.in_features, out_features)
            for target in self._lora_targets
            for name, out_features in zip(target.names, target.merged.output_sizes, strict=True)
        }
        return build_adapter_shapes(layer_sizes, rank)

    def initialize_adapter(self, lora: LoraConfig, seed: int, initial: Weights | None = None) -> Weights:
        """An adapter in module order. Layers missing from `initial` get a random lora_A and a zero lora_B."""
        shapes = self.get_adapter_shapes(lora.rank)
        initial_arrays = initial.arrays() if initial else {}
        check_adapter_shapes(initial.shapes if initial else {}, shapes)
        rng = np.random.default_rng(seed)

        def initialize(name: str, shape: tuple[int, ...]) -> np.ndarray:
            return rng.uniform(-1, 1, shape) / math.sqrt(shape[1]) if "lora_A" in name else np.zeros(shape)

        parts = [
            (initial_arrays[name] if name in initial_arrays else initialize(name, shape)).ravel()
            for name, shape in shapes.items()
        ]
        return Weights(shapes, np.concatenate(parts, dtype=np.float32), lora)

    def set_adapter(self, values: Tensor, lora: LoraConfig) -> None:
        """Activate a flat float32 adapter. Gradients flow back to `values`."""
        shapes = self.get_adapter_shapes(lora.rank).values()
        parts = values.to(self.dtype).split([math.prod(shape) for shape in shapes])
        factors = iter(part.view(shape) for part, shape in zip(parts, shapes, strict=True))
        for target in self._lora_targets:
            target.merged.set_lora([(next(factors), next(factors)) for _ in target.names], lora.alpha / lora.rank)

    @torch.no_grad()
    def load_weights(self, weights: Weights | None) -> None:
        """Load an adapter or full weights for sampling. None removes the adapter."""
        if weights is None:
            for target in self._lora_targets:
                target.merged.set_lora([], 0)
        elif weights.lora is None:
            for name, array in weights.arrays().items():
                self.model.get_parameter(name).copy_(to_tensor(array))
        else:
            if list(weights.shapes.items()) != list(self.get_adapter_shapes(weights.lora.rank).items()):
                weights = self.initialize_adapter(weights.lora, 0, weights)
            assert weights.lora is not None
            self.set_adapter(to_tensor(weights.values).to(self.device), weights.lora)

    def compute_logits(
        self,
        tree: PrefixTree,
        paths: Sequence[Sequence[int]],
        nodes: Sequence[int],
        start: int = 0,
        cache: attention.KeyValueCache | None = None,
    ) -> Tensor:
        """Run the tree's nodes from `start` on, and return the logits [len(nodes), vocab_size] of `nodes`."""
        if self._length_limit:
            self._length_limit.check(max(map(len, paths)))
        batch = attention.TreeBatch(tree, paths, start, cache, self.device, self._pads_length)
        output_indices = torch.as_tensor(np.asarray(nodes) - start, device=self.device)
        output = self.model(
            input_ids=batch.input_ids,
            position_ids=batch.position_ids,
            logits_to_keep=output_indices,
            use_cache=False,
            tree=batch,
        )
        return output.logits.squeeze(0)

    def compute_logprobs(self, samples: Sequence[TrainingSample], temperature: float = 1.0) -> Tensor:
        """The log-probability of every sampled token of the samples, in order."""
        tree = PrefixTree()
        paths = [tree.add(sample.context) for sample in samples]
        parent_nodes = [
            path[index - 1] for sample, path in zip(samples, paths, strict=True) for index in sample.sampled
        ]
        tokens = [sample.tokens[index] for sample in samples for index in sample.sampled]
        nodes, rows = np.unique(parent_nodes, return_inverse=True)
        logits = self.compute_logits(tree, paths, nodes.tolist())
        return compute_token_logprobs(
            logits, torch.as_tensor(rows, device=self.device), torch.tensor(tokens, device=self.device), temperature
        )
