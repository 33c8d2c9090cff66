"""Tensors that no buffer holds, as parts that each fit one."""
