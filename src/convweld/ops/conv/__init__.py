"""Dense convolution inside a unit."""
