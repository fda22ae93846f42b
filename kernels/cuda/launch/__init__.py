"""Compiling kernels, packing their arguments, and launching or replaying them."""
