"""CPU kernels: tree attention, linear layers with LoRA, and row-wise operations.

Numba compiles them on first use, without a system compiler, and caches the result.
"""

LANES = 16
"""The elements in a SIMD vector. It is defined here so that callers can check sizes without importing Numba."""
