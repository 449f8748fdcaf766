"""Max-pooling: as the last step of a norm's pass, or by itself."""
