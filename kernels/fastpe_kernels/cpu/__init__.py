"""The CPU backend: vector kernels in Numba, on our own threads or on PyTorch's."""
