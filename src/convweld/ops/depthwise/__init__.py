"""Depthwise convolution: each channel has filters of its own."""
