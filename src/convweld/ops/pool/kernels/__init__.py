"""The max-pool's kernels."""
