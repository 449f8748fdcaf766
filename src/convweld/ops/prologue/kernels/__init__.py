"""The kernels of a layer with a prologue."""
