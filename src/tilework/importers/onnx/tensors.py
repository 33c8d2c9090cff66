"""ONNX's element types and stored tensors, external data included."""

import math

import numpy as np
from onnx import SparseTensorProto, TensorProto, helper, numpy_helper

from tilework.core.errors import ModelError, UnsupportedError
from tilework.core.types import SUPPORTED, UINT8, Array, DType
from tilework.importers.contents import Contents, Extent
from tilework.importers.limits import check_shape
from tilework.importers.onnx.narrow import HELD, PACKED, STORED
from tilework.importers.onnx.wire import LeftOut

_TYPES = {helper.np_dtype_to_tensor_dtype(dtype): dtype for dtype in SUPPORTED}


def tensor_type(code: int) -> DType:
    if code not in _TYPES:
        known = code in TensorProto.DataType.values()
        raise UnsupportedError(f"the type {TensorProto.DataType.Name(code) if known else code}")
    return _TYPES[code]


def read_tensor(
    tensor: TensorProto | SparseTensorProto, left_out: LeftOut, contents: Contents
) -> Array:
    check_shape(tensor.dims)
    if isinstance(tensor, SparseTensorProto):
        return _read_sparse(tensor, left_out, contents)
    dtype = HELD[tensor.data_type] if tensor.data_type in HELD else tensor_type(tensor.data_type)
    is_external = tensor.data_location == TensorProto.EXTERNAL
    raw = contents.external(_extent(tensor)) if is_external else left_out.get(tensor.raw_data)
    if raw is not None:
        is_plain = tensor.data_type in _TYPES and dtype.kind != "b"
        if is_plain and len(raw) == math.prod(tensor.dims) * dtype.itemsize:
            return np.frombuffer(raw, dtype.newbyteorder("<")).reshape(tuple(tensor.dims))
        fields = {"name": tensor.name, "dims": tensor.dims, "data_type": tensor.data_type}
        tensor = TensorProto(**fields, raw_data=bytes(raw))
    try:
        array = numpy_helper.to_array(tensor)
    except (TypeError, ValueError) as error:
        raise ModelError(f"the data of {tensor.name!r} do not fill its shape: {error}") from None
    with np.errstate(all="ignore"):
        return array.view(UINT8) != 0 if dtype.kind == "b" else array.astype(dtype, copy=False)


def _extent(tensor: TensorProto) -> Extent:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    size = -(-math.prod(tensor.dims) * _bits(tensor.data_type) // 8)
    if int(entries.get("length", size)) != size:
        raise ModelError(f"the external data {location!r} do not fill {tensor.name!r}")
    return Extent(location, int(entries.get("offset", 0)), size)


def _bits(code: int) -> int:
    if code in PACKED:
        return PACKED[code][1]
    is_nibble = STORED.get(code) == "FLOAT4E2M1"
    return 4 if is_nibble else 8 * helper.tensor_dtype_to_np_dtype(code).itemsize


def _read_sparse(tensor: SparseTensorProto, left_out: LeftOut, contents: Contents) -> Array:
    values, indices = (read_tensor(x, left_out, contents) for x in (tensor.values, tensor.indices))
    dense = np.zeros(tuple(tensor.dims), values.dtype)
    np.put(
        dense,
        indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape),
        values,
    )
    return dense
