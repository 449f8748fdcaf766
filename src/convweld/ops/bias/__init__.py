"""What follows a convolution that has no norm: its bias, an add and an activation, in one pass each way."""
