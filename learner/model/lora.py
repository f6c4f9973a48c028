"""Frozen linear layers with LoRA adapters that can be swapped without touching the base weights."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from learner.kernels import LANES
from learner.model.prefix_tree import round_up


def apply_function(function: Any, *inputs: Any) -> Any:
    """Apply an autograd function. With gradients off, call `forward` directly to avoid the overhead of `apply`."""
    return function.apply(*inputs) if torch.is_grad_enabled() else function.forward(*inputs)


class TorchMatmul:
    """x @ weight.T in torch. On a CPU a persistent weight is packed for oneDNN once, instead of in every call."""

    def __init__(self, weight: Tensor, is_persistent: bool = False) -> None:
        self._is_packed = (
            is_persistent
            and weight.is_cpu
            and torch.backends.mkldnn.is_available()
            and (weight.dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported())
        )
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 128) if self._is_packed else weight

    def __call__(self, x: Tensor, addend: tuple[Tensor, TorchMatmul] | None = None) -> Tensor:
        """`addend` is a second input and its weight, whose product is added before the sum is rounded."""
        other = addend[1](addend[0]) if addend else None
        if not self._is_packed:
            return nn.functional.linear(x, self._weight) if other is None else other.addmm_(x, self._weight.T)
        if other is None:
            return torch.ops.mkldnn._linear_pointwise.default(x, self._weight, None, "none", [], "")
        return torch.ops.mkldnn._linear_pointwise.binary(x, other, self._weight, None, "add")


def _select_matmul_class(weight: Tensor) -> Any:
    if weight.is_cpu:
        from learner.kernels import packed_gemm

        if packed_gemm.is_supported(weight):
            return packed_gemm.PackedMatmul
    return TorchMatmul


class MergedLinearWithLoRA:
    """Linear layers that read the same input, such as q, k and v, computed as one matrix multiplication.

    The adapter is never merged into the weight, nor added to a rounded output: bfloat16 would lose small updates.
    """

    def __init__(self, weights: Sequence[Tensor], biases: Sequence[Tensor | None], is_trainable: bool) -> None:
        self.output_sizes = [len(weight) for weight in weights]
        weight, self.bias = weights[0] if len(weights) == 1 else torch.cat(list(weights)), None
        if any(bias is not None for bias in biases):
            pairs = zip(self.output_sizes, biases, strict=True)
            self.bias = torch.cat([weight.new_zeros(size) if bias is None else bias for size, bias in pairs])
        self.in_features = weight.shape[1]
        self._matmul_class = _select_matmul_class(weight)
        self.uses_torch_matmul = self._matmul_class is TorchMatmul
        operands = (weight, weight.T) if is_trainable else (weight,)
        self.base = [
            TorchMatmul(operand, is_persistent=True) if self.uses_torch_matmul else self._matmul_class(operand)
            for operand in operands
        ]
        """The matmul by the weight and, for the backward pass, by its transpose. Likewise `lora_A` and `lora_B`."""
        self.set_lora([], 0)
        self._input: Tensor | None = None
        self._outputs: dict[int, Tensor] = {}

    def set_lora(self, factors: Sequence[tuple[Tensor, Tensor]], scale: float) -> None:
        """`factors` holds each layer's A [rank, in] and B [out, rank]. An empty list removes the adapter."""
        self.adapter: tuple[Tensor, ...] = ()
        if factors:
            lora_A, lora_B = torch.cat([a for a, _ in factors]) * scale, torch.block_diag(*(b for _, b in factors))
            if padding := round_up(len(lora_A), LANES) - len(lora_A):
                lora_A, lora_B = nn.functional.pad(lora_A, (0, 0, 0, padding)), nn.functional.pad(lora_B, (0, padding))
            self.adapter = lora_A, lora_B
            operands = ((factor.detach(), factor.detach().T)[: len(self.base)] for factor in self.adapter)
            self.lora_A, self.lora_B = ([self._matmul_class(operand) for operand in pair] for pair in operands)

    def backward(self, grad: Tensor, x: Tensor, lora_hidden: Tensor) -> tuple[Tensor, ...]:
        """The gradients of `x`, lora_A and lora_B. `lora_hidden` is the saved output of lora_A."""
        if not self.adapter:
            return (self.base[1](grad),)
        grad_lora_hidden = self.lora_B[1](grad)
        return self.base[1](grad, (grad_lora_hidden, self.lora_A[1])), grad_lora_hidden.T @ x, (lora_hidden.T @ grad).T

    def forward_slice(self, x: Tensor, index: int) -> Tensor:
        """The output of layer `index`. The first call computes every layer's, and caches the others until read."""
        if x is not self._input or index not in self._outputs:
            merged_output, _ = apply_function(
                _MergedLinearFunction, self, x.reshape(-1, self.in_features).contiguous(), *self.adapter
            )
            merged_output = merged_output.unflatten(0, x.shape[:-1])
            if len(self.output_sizes) == 1:
                return merged_output
            self._input, self._outputs = x, dict(enumerate(merged_output.split_with_sizes(self.output_sizes, -1)))
        if len(self._outputs) == 1:
            self._input = None
        return self._outputs.pop(index)


class MergedLinearSlice(nn.Module):
    """Replaces one linear layer in the model, and reads its slice of a `MergedLinearWithLoRA`'s output."""

    def __init__(self, merged: MergedLinearWithLoRA, index: int) -> None:
        super().__init__()
        self.merged, self._index = merged, index
        self.in_features, self.out_features = merged.in_features, merged.output_sizes[index]

    def forward(self, x: Tensor) -> Tensor:
        return self.merged.forward_slice(x, self._index)


class _MergedLinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(merged: MergedLinearWithLoRA, x: Tensor, *adapter: Tensor) -> tuple[Tensor, Tensor | None]:
        lora_hidden = merged.lora_A[0](x) if adapter else None
        output = merged.base[0](x, None if lora_hidden is None else (lora_hidden, merged.lora_B[0]))
        return output if merged.bias is None else output.add_(merged.bias), lora_hidden

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        (merged, x, *adapter), lora_hidden = inputs, output[1]
        ctx.merged = copy.copy(merged)  # a snapshot of the current adapter
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x if adapter else None, lora_hidden)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: None) -> tuple[Tensor | None, ...]:
        return None, *ctx.merged.backward(grad.contiguous(), *ctx.saved_tensors)
