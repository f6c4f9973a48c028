"""A frozen Llama-style decoder layer fused into one call, because call overhead dominates a sampler's short passes."""

import copy
import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from learner.kernels import LANES, attention, rowwise
from learner.kernels.launch import allocate_aligned, allocating_function, as_tensor, as_word_array, kernel
from learner.kernels.packed_gemm import packed_matmul
from learner.kernels.simd import Matrix, elements_per_word

# Other families add operations to layers of the same shape, such as clipping or position-dependent scaling.
_FUSIBLE_LAYERS = ("LlamaDecoderLayer", "MistralDecoderLayer", "Qwen2DecoderLayer")


def build_fused_decoder_layer(module: Any) -> nn.Module | None:
    """None if `module` cannot be fused. Its linear layers must already be `MergedLinearSlice`s."""
    if type(module).__name__ not in _FUSIBLE_LAYERS:
        return None
    linears = [
        projection.merged
        for projection in (module.self_attn.q_proj, module.self_attn.o_proj, module.mlp.up_proj, module.mlp.down_proj)
    ]
    is_fusible = module.self_attn.head_dim % (2 * LANES) == 0 and not any(
        linear.uses_torch_matmul for linear in linears
    )
    return _FusedDecoderLayer(module, linears) if is_fusible and module.mlp.config.hidden_act == "silu" else None


class _SavedActivations(NamedTuple):
    """What the backward pass needs, in order of computation. A `lora_hidden` is the output of lora_A."""

    normed: Any
    qkv_lora_hidden: Any
    query: Any
    attn_output: Any
    o_lora_hidden: Any
    residual: Any
    mlp_input: Any
    gate_up_lora_hidden: Any
    gate_up_output: Any
    mlp_hidden: Any
    down_lora_hidden: Any


class _FusedDecoderLayer(nn.Module):
    def __init__(self, module: Any, linears: list[Any]) -> None:
        super().__init__()
        self_attn, norms = module.self_attn, (module.input_layernorm, module.post_attention_layernorm)
        self.linears, self.epsilon = linears, norms[0].variance_epsilon
        self.norm_weights = tuple(as_word_array(norm.weight.clone()[None]) for norm in norms)
        self._scale, self._head_dim = self_attn.scaling, self_attn.head_dim
        self._num_heads, self._num_kv_heads = (
            linear.out_features // self_attn.head_dim for linear in (self_attn.q_proj, self_attn.k_proj)
        )

    def forward(self, hidden_states: Tensor, *, position_embeddings: Any, tree: Any, **_: Any) -> Tensor:
        kv_shape = self._num_kv_heads, self._head_dim
        plan = tree.get_attention(hidden_states, self._num_heads, *kv_shape, self._head_dim).get_plan(self._scale)
        kv_buffers = tree.get_kv_buffers(hidden_states, kv_shape, kv_shape)
        context = (
            *(as_word_array(table)[0] for table in position_embeddings),
            *map(attention.as_head_rows, kv_buffers),
            tree.start,
            plan,
        )
        if torch.is_grad_enabled():
            return _FusedDecoderFunction.apply(
                self, hidden_states, context, *(factor for linear in self.linears for factor in linear.adapter)
            )
        return self.compute(hidden_states, context)[0]

    def compute(self, x: Tensor, context: Any) -> tuple[Tensor, Any]:
        weights = tuple(_get_weight_arrays(linear) for linear in self.linears)
        out, activations = _forward(
            as_word_array(x.contiguous())[0], self.norm_weights, self.epsilon, weights, *context
        )
        return as_tensor(out[None]), activations


def _get_weight_arrays(linear: Any) -> tuple[Any, ...]:
    base = linear.base[0]
    bias = base.empty_panels[0] if linear.bias is None else as_word_array(linear.bias[None])
    if not linear.adapter:
        return base.out_features, base.panels, bias, 0, base.empty_panels[:0], base.empty_panels
    lora_A, lora_B = linear.lora_A[0], linear.lora_B[0]
    return base.out_features, base.panels, bias, lora_A.out_features, lora_A.panels, lora_B.panels


@allocating_function
def _apply_linear(x: Matrix, weights: Any) -> tuple[Matrix, Matrix]:
    out_features, base, bias, rank, lora_A, lora_B = weights
    out = allocate_aligned(len(x), out_features // elements_per_word(x), x.dtype)
    lora_hidden = allocate_aligned(len(x), rank // elements_per_word(x), x.dtype)
    packed_matmul(lora_hidden, x, lora_A, x, np.empty((len(lora_A), 0, 1), x.dtype))
    packed_matmul(out, x, base, lora_hidden, lora_B)
    if len(bias):
        rowwise.add(out, bias)
    return out, lora_hidden


@functools.partial(kernel, parallel=False)
def _forward(
    x: Matrix, norm_weights: Any, epsilon: float, weights: Any, cos: Matrix, sin: Matrix, key: Matrix, value: Matrix,
    start: int, plan: Any,
) -> tuple[Matrix, Any]:  # fmt: skip
    node_count, head_dim, num_heads, num_kv_heads = len(x), key.shape[1], plan[1], plan[2]
    normed = allocate_aligned(node_count, x.shape[1], x.dtype)
    mlp_input = allocate_aligned(node_count, x.shape[1], x.dtype)
    query = allocate_aligned(node_count, num_heads * head_dim, x.dtype)
    attn_output = allocate_aligned(node_count, num_heads * head_dim, x.dtype)

    rowwise.rms_norm(normed, x, norm_weights[0], epsilon)
    qkv_output, qkv_lora_hidden = _apply_linear(normed, weights[0])
    new_rows = slice(start * num_kv_heads, (start + node_count) * num_kv_heads)
    backward = np.bool_(False)  # a literal would compile `apply_rotary` twice
    rowwise.apply_rotary(
        qkv_output,
        query,
        key[new_rows].reshape(node_count, -1),
        value[new_rows].reshape(node_count, -1),
        cos,
        sin,
        backward,
    )
    attention.forward(attn_output.reshape(-1, head_dim), query.reshape(-1, head_dim), key, value, *plan)
    residual, o_lora_hidden = _apply_linear(attn_output, weights[1])
    rowwise.add(residual, x)

    rowwise.rms_norm(mlp_input, residual, norm_weights[1], epsilon)
    gate_up_output, gate_up_lora_hidden = _apply_linear(mlp_input, weights[2])
    mlp_hidden = allocate_aligned(node_count, gate_up_output.shape[1] // 2, x.dtype)
    rowwise.swiglu(mlp_hidden, gate_up_output)
    out, down_lora_hidden = _apply_linear(mlp_hidden, weights[3])
    rowwise.add(out, residual)
    return out, (
        normed,
        qkv_lora_hidden,
        query,
        attn_output,
        o_lora_hidden,
        residual,
        mlp_input,
        gate_up_lora_hidden,
        gate_up_output,
        mlp_hidden,
        down_lora_hidden,
    )


class _FusedDecoderFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: _FusedDecoderLayer, x: Tensor, context: Any, *_: Tensor) -> Tensor:
        out, activations = layer.compute(x, context)
        ctx.layer, ctx.context, ctx.linears = layer, context, [copy.copy(linear) for linear in layer.linears]
        ctx.save_for_backward(x, *map(as_tensor, activations))
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        layer, (cos, sin, key, value, _, plan), (x, *saved) = ctx.layer, ctx.context, ctx.saved_tensors
        (qkv, o, gate_up, down), activations, grad_out = ctx.linears, _SavedActivations(*saved), grad[0].contiguous()

        grad_mlp_hidden, *down_lora_grads = down.backward(
            grad_out, activations.mlp_hidden, activations.down_lora_hidden
        )
        rowwise.swiglu_backward(as_word_array(activations.gate_up_output), as_word_array(grad_mlp_hidden))
        grad_residual, *gate_up_lora_grads = gate_up.backward(
            activations.gate_up_output, activations.mlp_input, activations.gate_up_lora_hidden
        )
        rowwise.rms_norm_backward(
            as_word_array(grad_residual),
            as_word_array(activations.residual),
            layer.norm_weights[1],
            layer.epsilon,
            as_word_array(grad_out),
        )

        grad_attn_output, *o_lora_grads = o.backward(grad_residual, activations.attn_output, activations.o_lora_hidden)
        grad_heads, query = (
            as_word_array(tensor).reshape(-1, key.shape[1]) for tensor in (grad_attn_output, activations.query)
        )
        attention_grads = (
            as_word_array(tensor.view(len(grad_out), -1))
            for tensor in attention.compute_gradients(grad_heads, query, key, value, plan)
        )
        grad_qkv = grad.new_empty(len(grad_out), sum(qkv.output_sizes))
        rowwise.apply_rotary(as_word_array(grad_qkv), *attention_grads, cos, sin, True)
        grad_x, *qkv_lora_grads = qkv.backward(grad_qkv, activations.normed, activations.qkv_lora_hidden)
        rowwise.rms_norm_backward(
            as_word_array(grad_x),
            as_word_array(x[0]),
            layer.norm_weights[0],
            layer.epsilon,
            as_word_array(grad_residual),
        )
        return None, grad_x[None], None, *qkv_lora_grads, *o_lora_grads, *gate_up_lora_grads, *down_lora_grads
