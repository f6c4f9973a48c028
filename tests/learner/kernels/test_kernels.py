"""Compares each kernel with torch in float64."""

import os
import platform
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from learner.kernels import rowwise
from learner.kernels.attention import TreeAttention
from learner.kernels.launch import as_word_array
from learner.kernels.packed_gemm import PackedMatmul
from learner.model.prefix_tree import PrefixTree

HYPOTHESIS_SETTINGS = settings(derandomize=True, deadline=None, max_examples=40)
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
SIZES = st.integers(1, 9).map(lambda vector_count: 16 * vector_count)


def build_random_tensors(dtype, *shapes, std=1):
    generator = torch.Generator().manual_seed(0)
    return [(std * torch.randn(shape, generator=generator)).to(dtype) for shape in shapes]


def assert_close(actual, expected):
    tolerance = 1e-5 if actual.dtype == torch.float32 else 0.01
    assert actual.shape == expected.shape
    assert (actual.double() - expected).norm() <= tolerance * (expected.norm() + 1)


def assert_same_with_gradients(kernel, reference, inputs):
    kernel_inputs = [tensor.requires_grad_() for tensor in inputs]
    float64_inputs = [tensor.detach().double().requires_grad_() for tensor in inputs]
    actual, expected = kernel(*kernel_inputs), reference(*float64_inputs)
    assert_close(actual, expected)
    (grad,) = build_random_tensors(actual.dtype, actual.shape)
    gradients = (
        torch.autograd.grad(actual, kernel_inputs, grad),
        torch.autograd.grad(expected, float64_inputs, grad.double()),
    )
    for pair in zip(*gradients, strict=True):
        assert_close(*pair)


@DTYPES
@HYPOTHESIS_SETTINGS
@given(
    sequences=st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=60), min_size=1, max_size=10),
    cached_fraction=st.floats(0, 0.99),
    num_queries_per_kv=st.sampled_from([1, 3, 4, 7]),
    head_dim=st.sampled_from([16, 64, 80]),
)
def test_a_node_attends_only_to_its_ancestors(dtype, sequences, cached_fraction, num_queries_per_kv, head_dim):
    tree = PrefixTree()
    paths = [tree.add(sequence) for sequence in sequences]
    start, mask = int(cached_fraction * len(tree)), torch.zeros(len(tree), len(tree), dtype=torch.bool)
    for path in paths:
        for depth, node in enumerate(path):
            mask[node, path[: depth + 1]] = True

    def reference(*states):
        heads_first = (tensor.transpose(0, 1) for tensor in states)
        return functional.scaled_dot_product_attention(*heads_first, mask[start:], scale=0.2, enable_gqa=True)

    attend = TreeAttention(tree.parents, start, 2 * num_queries_per_kv, 2)
    inputs = build_random_tensors(
        dtype, (len(tree) - start, 2 * num_queries_per_kv, head_dim), *[(len(tree), 2, head_dim)] * 2
    )
    assert_same_with_gradients(lambda *states: attend(*states, 0.2).transpose(0, 1), reference, inputs)


@DTYPES
@HYPOTHESIS_SETTINGS
@given(row_count=st.integers(1, 40) | st.just(2501), in_features=SIZES, out_features=SIZES, rank=SIZES)
def test_packed_matmul_handles_any_row_count(dtype, row_count, in_features, out_features, rank):
    x, weight, lora_hidden, lora_B = build_random_tensors(
        dtype, (row_count, in_features), (out_features, in_features), (row_count, rank), (out_features, rank)
    )
    base_output = x.double() @ weight.double().T
    assert_close(PackedMatmul(weight)(x), base_output)
    assert_close(
        PackedMatmul(weight)(x, (lora_hidden, PackedMatmul(lora_B))),
        base_output + lora_hidden.double() @ lora_B.double().T,
    )


@DTYPES
@pytest.mark.parametrize("std", [1e-3, 1, 300])
def test_rms_norm_and_swiglu_handle_small_and_large_magnitudes(dtype, std):
    (x,) = build_random_tensors(dtype, (7, 96), std=std)
    (weight, grad, grad_residual, grad_gated) = build_random_tensors(dtype, (1, 96), (7, 96), (7, 96), (7, 48))
    float64_inputs = x.double().clone().requires_grad_()
    normed = torch.empty_like(x)
    gated = torch.empty_like(grad_gated)

    rowwise.rms_norm(as_word_array(normed), as_word_array(x), as_word_array(weight), 1e-5)
    assert_close(normed, expected := functional.rms_norm(float64_inputs, [96], weight[0].double(), 1e-5))
    expected = torch.autograd.grad(expected, float64_inputs, grad.double())[0] + grad_residual
    rowwise.rms_norm_backward(
        as_word_array(grad), as_word_array(x), as_word_array(weight), 1e-5, as_word_array(grad_residual)
    )
    assert_close(grad, expected)

    rowwise.swiglu(as_word_array(gated), as_word_array(x))
    assert_close(gated, expected := functional.silu(float64_inputs[:, :48]) * float64_inputs[:, 48:])
    (expected,) = torch.autograd.grad(expected, float64_inputs, grad_gated.double())
    rowwise.swiglu_backward(as_word_array(x), as_word_array(grad_gated))
    assert_close(x, expected)


@DTYPES
def test_nan_propagates_so_that_divergence_is_detected(dtype):
    query, key, weight, gated = build_random_tensors(dtype, (2, 1, 32), (2, 1, 32), (16, 32), (2, 16))
    query[1, 0, 3] = torch.nan
    attended = TreeAttention([-1, 0], 0, 1, 1)(query, key, key, 1.0)
    rowwise.swiglu(as_word_array(gated), as_word_array(query[:, 0]))
    for output in (attended[:, 0], gated, PackedMatmul(weight)(query[:, 0])):
        assert output.isnan().any(1).tolist() == [False, True]


@pytest.mark.skipif(platform.machine() != "x86_64" or "NUMBA_CPU_NAME" in os.environ, reason="compiles for x86")
def test_kernels_pass_with_only_avx2_and_three_threads():
    avx2_environment = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma", "NUMBA_NUM_THREADS": "3"}
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "not bfloat16 or matmul"]
    result = subprocess.run(command, env=os.environ | avx2_environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
