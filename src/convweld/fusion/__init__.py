"""`fuse`, `unfuse` and `explain`: trace a forward, match chains in it, guard the result and install it."""
