"""Upsampling and average pools: each output pixel is a weighted sum of input pixels, one axis at a time."""
