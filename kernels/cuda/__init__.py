"""The CUDA back end. A launcher and its kernels share a file stem; device/ holds the shared headers."""
