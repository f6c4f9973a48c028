"""Kernel compilation, conversion between tensors and word arrays, and the thread count."""

import math
import zlib
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from learner.kernels import LANES
from learner.kernels.simd import power_of_two

# On Linux `omp` is the OpenMP runtime that torch has loaded, so both use one thread pool.
numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]
_torch_thread_count = torch.get_num_threads()
numba.get_num_threads()  # starts Numba's threads, which resets OpenMP's count
torch.set_num_threads(_torch_thread_count)

_INNER_OPTIONS = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
inner_function = numba.njit(**_INNER_OPTIONS, _nrt=False)
"""Decorates a function that only kernels call. Reference counting is off, so it cannot allocate or return arrays."""
allocating_function = numba.njit(**_INNER_OPTIONS, _nrt=True)
"""Decorates a function that only kernels call and that allocates arrays."""
_SOURCE_CHECKSUM = zlib.crc32(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))

LOG2_E = math.log2(math.e)
_TAYLOR_COEFFICIENTS = tuple(math.log(2) ** n / math.factorial(n) for n in range(6, -1, -1))


def kernel(function: Any, parallel: bool = True) -> Any:
    """Decorate a function that Python calls.

    Numba's cache does not detect changes in other files, so the checksum of all kernel sources is added to the name.
    """
    function.__qualname__ += f"_{_SOURCE_CHECKSUM:x}"
    return numba.njit(function, error_model="numpy", no_cfunc_wrapper=True, parallel=parallel, cache=True)


def sync_thread_count() -> None:
    numba.set_num_threads(min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS))


def as_word_array(tensor: Tensor) -> np.ndarray:
    """A view of a contiguous tensor as 32-bit words."""
    return (tensor.view(torch.int32) if tensor.dtype == torch.bfloat16 else tensor.detach()).numpy()


def as_tensor(array: np.ndarray) -> Tensor:
    """The inverse of `as_word_array`."""
    return torch.from_numpy(array).view(torch.bfloat16 if array.dtype == np.int32 else torch.float32)


@inner_function
def exp2(x: Any) -> Any:
    """2 ** x with a relative error below 2e-7. It is 0 below x = -127, and saturates at x = 127."""
    x = min(max(x, -127.0), 127.0)
    integer = (x + 1.5 * 2**23) - 1.5 * 2**23
    fraction, c = x - integer, _TAYLOR_COEFFICIENTS
    series = (
        ((((fraction * c[0] + c[1]) * fraction + c[2]) * fraction + c[3]) * fraction + c[4]) * fraction + c[5]
    ) * fraction + c[6]
    return series * power_of_two(integer)


@allocating_function
def allocate_aligned(row_count: int, column_count: int, dtype: Any) -> np.ndarray:
    """An uninitialised matrix of words, aligned to a cache line so that no vector spans two lines."""
    buffer = np.empty(row_count * column_count + LANES, dtype)
    offset = -np.int64(buffer.ctypes.data) // 4 % LANES
    return buffer[offset : offset + row_count * column_count].reshape(row_count, column_count)
