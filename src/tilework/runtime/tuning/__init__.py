"""Searching each kernel's parameter space on the user's device."""
