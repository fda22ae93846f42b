"""Attention: fused over packed sequences, one token at a time, and with probabilities in memory."""
