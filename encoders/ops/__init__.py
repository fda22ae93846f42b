"""Attention, the dense layer and LayerNorm, each usable alone."""
