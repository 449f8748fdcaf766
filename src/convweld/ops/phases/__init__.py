"""A layer that enlarges its map, as a convolution on the small one. Each pixel of that gives several: its *phases*."""
