"""Squeeze-and-excitation as a norm's tail, so that the map before the gate is never stored. See docs/design.md."""
