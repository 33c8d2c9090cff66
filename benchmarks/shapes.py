"""The reductions that are measured, on a GPU and on a CPU."""

REDUCTION_TYPES = ("float32", "float16", "uint8")


def reduction_shapes(size, rows):
    """For each label, a shape of `size` elements and the axis to reduce."""
    return {
        "flat": ((size,), None),
        f"{rows} rows, axis 1": ((rows, size // rows), 1),
        f"{rows} rows, axis 0": ((rows, size // rows), 0),
        "rows of 16, axis 1": ((size // 16, 16), 1),
        "rows of 16, axis 0": ((size // 16, 16), 0),
    }
