"""The ops. Each folder uses the same file names; docs/design.md lists them."""
