"""With Y = X Wᵀ for X of M×C and W of K×C, everything that batch norm needs of Y comes from X."""
