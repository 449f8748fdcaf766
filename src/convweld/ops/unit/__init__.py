"""Chains of convolution, norm, add and activation, each run as one autograd node. No kernels live here."""
