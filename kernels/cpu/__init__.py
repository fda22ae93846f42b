"""The NumPy back end: float32 arithmetic, rounded to the dtype where the CUDA kernels round."""
