"""The CUDA backend: kernels in numba.cuda, launched through the driver with scalar arguments."""
