"""A widening 1×1 convolution folded into its batch norm, so that its output is never stored. See docs/design.md."""
