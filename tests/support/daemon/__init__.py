"""Helpers that start, connect to and inject faults into kvkeepd processes."""
