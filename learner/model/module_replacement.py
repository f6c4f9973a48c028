"""Replaces the modules of a frozen transformers model with merged and fused ones."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from learner.model.lora import MergedLinearSlice, MergedLinearWithLoRA


@dataclass(frozen=True)
class LoraTarget:
    """A merged linear layer, and the module names of the layers that it replaces."""

    merged: MergedLinearWithLoRA
    names: list[str]


@torch.no_grad()
def replace_modules(model: nn.Module, run_forward: Callable[[], object], is_trainable: bool) -> list[LoraTarget]:
    """Return the LoRA targets: every linear layer but the output head. `run_forward` runs the model once."""
    output_head = model.get_output_embeddings()  # type: ignore[operator]
    lora_targets = []
    for names in _group_linears_by_input(model, run_forward):
        layers = [model.get_submodule(name) for name in names]
        weights = [layer.weight.T if isinstance(layer, Conv1D) else layer.weight for layer in layers]
        merged = MergedLinearWithLoRA(weights, [layer.bias for layer in layers], is_trainable)  # type: ignore[arg-type,misc]
        for index, name in enumerate(names):
            model.set_submodule(name, MergedLinearSlice(merged, index))
        if output_head not in layers:
            lora_targets.append(LoraTarget(merged, names))
    if next(model.parameters()).is_cpu:
        from learner.kernels.decoder import build_fused_decoder_layer

        for name, module in list(model.named_modules()):
            if replacement := build_fused_decoder_layer(module):
                model.set_submodule(name, replacement)
    # A remaining view of the memory-mapped weights file, such as the embeddings, would keep all of it resident.
    for parameter in model.parameters():
        if parameter.is_cpu:
            parameter.data = parameter.data.clone()
    return lora_targets


def get_lora_target_sizes(model_directory: str) -> dict[str, tuple[int, int]]:
    """The (in_features, out_features) of each layer that `replace_modules` would adapt. No weights are loaded."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model_directory))
    return {
        name: (module.nx, module.nf) if isinstance(module, Conv1D) else (module.in_features, module.out_features)
        for name, module in model.named_modules()
        if type(module) in (nn.Linear, Conv1D) and module is not model.get_output_embeddings()
    }


def _group_linears_by_input(model: nn.Module, run_forward: Callable[[], object]) -> list[list[str]]:
    """The linear layers' names in module order. Consecutive layers that receive the same tensor object are grouped."""
    inputs: dict[nn.Module, Tensor] = {}
    layers = {name: module for name, module in model.named_modules() if type(module) in (nn.Linear, Conv1D)}
    hooks = [
        layer.register_forward_pre_hook(lambda module, arguments: inputs.update({module: arguments[0]}))
        for layer in layers.values()
    ]
    run_forward()
    for hook in hooks:
        hook.remove()
    groups: list[list[str]] = []
    for name, layer in layers.items():
        if groups and layer in inputs and inputs.get(layers[groups[-1][0]]) is inputs[layer]:
            groups[-1].append(name)
        else:
            groups.append([name])
    return groups
