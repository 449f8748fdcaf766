"""Benchmarks: cases, peers, timing and tables."""
