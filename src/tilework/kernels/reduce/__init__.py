"""Reductions over any axes, and normalisations of whole rows."""
