"""A widening 1×1 layer whose statistics come from its input's Gram matrix, so that its y is never stored."""
