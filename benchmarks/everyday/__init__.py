"""Whole jobs as users run them: a Hugging Face model with random weights, and a new batch at every step."""
