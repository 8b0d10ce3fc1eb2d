"""Helpers that the Python tests and benchmarks share."""
