"""Turns the fused part of a step into statements, for every family of kernels."""
