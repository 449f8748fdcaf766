"""Helpers that several ops share."""
