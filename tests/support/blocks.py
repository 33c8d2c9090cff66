"""Random block-quantized matrices, each with its elements in float64."""

import numpy as np

from tilework.graph import build as g

#: Bits, block, the zero, and the type and span of each scale and of each offset.
FORMATS = {
    "q4_0": (4, 32, 8, [("float16", 32)], []),
    "q4_1": (4, 32, 0, [("float16", 32)], [("float16", 32)]),
    "q5_0": (5, 32, 16, [("float16", 32)], []),
    "q8_0": (8, 32, "signed", [("float16", 32)], []),
    "q4_k": (4, 32, 0, [("uint8", 32), ("float16", 256)], [("uint8", 32), ("float16", 256)]),
    "q5_k": (5, 32, 0, [("uint8", 32), ("float16", 256)], [("uint8", 32), ("float16", 256)]),
    "q6_k": (6, 16, 32, [("int8", 16), ("float16", 256)], []),
    "zeros": (4, 128, "each", [("float32", 128)], []),
    "two bits": (2, 24, 2, [("float32", 24)], []),
    "levels": (4, 64, "levels", [("float32", 64)], []),
}


def block_matrix(name, rows, depth, seed=0):
    bits, block, zero, *factors = FORMATS[name]
    rng = np.random.default_rng(seed)
    codes = rng.integers(1 << bits, size=(rows, depth), dtype=np.uint8)
    levels, options = codes.astype(float), {}

    def spread(array, span):
        return np.repeat(array.astype(float), span, 1)[:, :depth]

    def product(parts, size):
        given, total = [], 1.0 if parts else 0.0
        for dtype, span in parts:
            shape = rows, -(-depth // span)
            if "int" in dtype:
                array = rng.integers(-64 * (dtype == "int8"), 64, shape).astype(dtype)
            else:
                array = (rng.uniform(-size, size, shape) / 64 ** (len(parts) - 1)).astype(dtype)
            given.append(g.constant(array))
            total = total * spread(array, span)
        return given, total

    if zero == "signed":
        codes = codes.view(np.int8)
        levels = codes.astype(float)
    elif zero == "each":
        zeros = rng.integers(1 << bits, size=(rows, -(-depth // block)), dtype=np.uint8)
        levels, options = levels - spread(zeros, block), {"zero": g.constant(zeros)}
    elif zero == "levels":
        table = rng.uniform(-8, 8, 16).astype(np.float32)
        levels, options = table[codes], {"levels": table.tolist()}
    else:
        levels, options = levels - zero, {"zero": zero}
    (scales, scale), (offsets, offset) = product(factors[0], 2.0**-bits), product(factors[1], 0.5)
    matrix = g.block_quantized(
        g.constant(codes), scales, bits=bits, block=block, offsets=offsets, **options
    )
    return matrix, levels * scale + offset
