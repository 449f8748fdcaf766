"""Dense and grouped convolution before a norm."""
