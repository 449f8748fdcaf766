"""Layer norm over a map's channels. A pixel's statistics span one row, so each direction is a single pass."""
