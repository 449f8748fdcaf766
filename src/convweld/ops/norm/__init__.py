"""Batch, group and instance norm: moments, finalize, the pass that applies it with its tail, and the way back."""
