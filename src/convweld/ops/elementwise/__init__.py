"""Activations, their masks, adds and copies."""
