"""Memory-bound kernels: LayerNorm, packing, conversion and sums."""
