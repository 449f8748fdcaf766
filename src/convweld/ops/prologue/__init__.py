"""A 1×1 layer that applies the norm and the activation before it as it loads. Neither their output nor its gradient is
ever stored."""
