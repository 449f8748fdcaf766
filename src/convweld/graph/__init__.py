"""A run of layers as data: its nodes, the rewrites that fuse them, and the schedule that runs them."""
