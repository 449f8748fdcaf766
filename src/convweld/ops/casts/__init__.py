"""Many weights brought into the dtype and layout that kernels take, in one launch."""
