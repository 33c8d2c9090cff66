"""Convolutions that filter each channel by itself."""
