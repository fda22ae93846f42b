"""A whole model as operations, from token ids to the pooled output, and its replay from CUDA graphs."""
