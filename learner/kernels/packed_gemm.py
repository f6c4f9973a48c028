"""A linear layer and its LoRA term as one GEMM, over weights packed once into panels in the order of access."""

import torch
from numba import prange
from torch import Tensor, nn

from learner.kernels import LANES
from learner.kernels.gemm_microkernel import BLOCK_ROWS, CPU_FEATURES, MAX_BLOCK_VECTORS, compute_block
from learner.kernels.launch import as_word_array, kernel
from learner.kernels.simd import Matrix, elements_per_word

_PANEL_WIDTH = MAX_BLOCK_VECTORS * LANES
# The left operand is processed in chunks of this many words, which stay in the L2 cache across all panels.
_CHUNK_WORDS = 80_000


def is_supported(weight: Tensor) -> bool:
    """Matrix units, such as Intel's AMX, are faster than vector instructions, and only torch's libraries use them."""
    has_amx = "+amx-bf16" in CPU_FEATURES and weight.dtype == torch.bfloat16
    return "+avx2" in CPU_FEATURES and not has_amx and all(size % LANES == 0 for size in weight.shape)


class PackedMatmul:
    """x @ weight.T, for a weight whose dimensions are multiples of `LANES`."""

    def __init__(self, weight: Tensor) -> None:
        self.out_features = len(weight)
        padding = -self.out_features % _PANEL_WIDTH
        padded = nn.functional.pad(weight, (0, 0, 0, padding)) if padding else weight
        word_dtype = torch.int32 if weight.dtype == torch.bfloat16 else weight.dtype
        self.panels = padded.contiguous().view(word_dtype).unflatten(0, (-1, _PANEL_WIDTH)).mT.contiguous().numpy()
        self.empty_panels = self.panels[:, :0].copy()
        """The same number of panels with an inner dimension of 0: an operand that adds nothing."""

    def __call__(self, x: Tensor, addend: tuple[Tensor, PackedMatmul] | None = None) -> Tensor:
        """`addend` is a second input and its weight, whose product is added before the sum is rounded."""
        out, left = x.new_empty(x.shape[0], self.out_features), as_word_array(x)
        other = (as_word_array(addend[0]), addend[1].panels) if addend else (left, self.empty_panels)
        packed_matmul(as_word_array(out), left, self.panels, *other)
        return out


@kernel
def packed_matmul(out: Matrix, x: Matrix, panels: Matrix, other: Matrix, other_panels: Matrix) -> None:
    panel_count, inner_size, out_features = len(panels), x.shape[1], out.shape[1] * elements_per_word(out)
    # If even one panel exceeds the cache, as in the output head's gradient, one chunk reads each panel only once.
    chunk_count = -(-len(x) * inner_size // _CHUNK_WORDS) if inner_size * _PANEL_WIDTH <= _CHUNK_WORDS else 1
    chunk_rows = -(-len(x) // (chunk_count * BLOCK_ROWS)) * BLOCK_ROWS
    # Each block of a panel prefetches an equal fraction of the next panel.
    prefetch_stride = -(-4 * _PANEL_WIDTH * BLOCK_ROWS // chunk_rows)
    for task in prange(chunk_count * panel_count):
        first_row, panel = int(task) // panel_count * chunk_rows, int(task) % panel_count
        terms = (x, panels[panel]), (other, other_panels[panel])
        vector_count = min(MAX_BLOCK_VECTORS, out_features // LANES - panel * MAX_BLOCK_VECTORS)
        for row in range(first_row, min(first_row + chunk_rows, len(x)), BLOCK_ROWS):
            prefetch_offset = (4 * _PANEL_WIDTH + (row - first_row) // BLOCK_ROWS * prefetch_stride) * inner_size
            compute_block(
                out, terms, row, len(x), 0, panel * _PANEL_WIDTH, prefetch_offset, prefetch_stride, vector_count
            )
