"""Attention over short sequences, whose scores never leave local memory."""
