"""The norms' device code. A feature map is a dense matrix: one row a pixel, one column a channel."""
