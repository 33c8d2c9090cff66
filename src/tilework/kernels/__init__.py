"""How operators are computed: a folder for each family of kernels. No driver calls."""
