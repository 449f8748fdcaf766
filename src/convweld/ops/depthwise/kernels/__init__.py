"""Device code, in three families: `sliding` for small kernels, `banded` for large ones and `general` for the rest."""
