"""Keeps the arrays that a compiled function names from changing between its traces."""
