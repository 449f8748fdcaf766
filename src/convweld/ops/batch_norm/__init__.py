"""Batch norm with what follows it: statistics, finalize, and scale-shift-add-activation."""
