"""Attention whose scores never leave local memory."""
