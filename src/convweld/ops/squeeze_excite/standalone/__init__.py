"""Global average pooling, and squeeze-and-excitation: a map scaled by factors made from its own mean."""
