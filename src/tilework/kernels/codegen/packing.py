"""Between the words of a buffer and the lanes that are computed with."""

from collections.abc import Collection

from tilework.core import types
from tilework.core.types import DType
from tilework.kernels.codegen.vector import Vector, suffix

_STORED_AS = {
    types.BOOL: "uchar",
    types.INT8: "char",
    types.UINT8: "uchar",
    types.INT16: "short",
    types.UINT16: "ushort",
    types.INT64: "long",
    types.FLOAT16: "half",
    types.FLOAT64: "double",
}


def unpack(words: str, dtype: DType, lanes: int) -> str:
    n = suffix(lanes)
    if dtype.itemsize != 4:
        return f"unpack_{_STORED_AS[dtype]}{n}({words})"
    return {"f": f"from_bits{n}({words})", "i": f"to_int{n}({words})", "u": words}[dtype.kind]


def pack(vector: Vector, dtype: DType, features: Collection[str] = ()) -> Vector:
    """Words that go straight to memory may be packed with the device's `features`."""
    n = suffix(vector.lanes)
    if dtype == types.FLOAT16 and "even_halves" in features:
        word = "pack_even_half"
    elif dtype.itemsize != 4:
        word = "pack_" + _STORED_AS[dtype].removeprefix("u")
    else:
        word = "to_bits" if dtype.kind == "f" else "to_uint"
    return Vector(f"{word}{n}({vector})", "uint", vector.lanes * dtype.itemsize // 4)
