"""Map kernels: each work-item computes whole output words from an expression of their index."""
