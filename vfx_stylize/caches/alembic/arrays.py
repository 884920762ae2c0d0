"""Conversion between NumPy's arrays and Imath's, of which only some have the buffer protocol."""

from typing import Any

import imath
import numpy as np
from numpy.typing import NDArray

_BUFFER_TYPES = {
    getattr(imath, f"{name}Array")
    for name in ("UnsignedChar", "Int", "Float", "Double", "V2s", "V2i", "V2f", "V2d", "V3s", "V3i", "V3f", "V3d")
}
_COMPONENT_NAMES = {imath.C3fArray: "rgb", imath.C4fArray: "rgba", imath.QuatfArray: "rxyz", imath.QuatdArray: "rxyz"}
_SCALAR_DTYPES: dict[Any, type] = {
    imath.BoolArray: np.bool_,
    imath.SignedCharArray: np.int8,
    imath.ShortArray: np.int16,
    imath.UnsignedShortArray: np.uint16,
    imath.UnsignedIntArray: np.uint32,
    imath.StringArray: np.str_,
}


def convert_to_numpy(array: Any) -> NDArray[Any] | None:
    """Return an (N,) or (N, C) copy, or None for matrices, boxes and other types that are no point attributes."""
    if type(array) in _BUFFER_TYPES:
        return np.array(array)
    if names := _COMPONENT_NAMES.get(type(array)):
        return np.stack([np.array(getattr(array, name)[:]) for name in names], 1)
    dtype = _SCALAR_DTYPES.get(type(array))
    return np.array([array[index] for index in range(len(array))], dtype) if dtype else None


def convert_to_imath(values: NDArray[Any], array_type: Any) -> Any:
    """Return `values` as an `array_type`, flattening them if that has fewer components."""
    if names := _COMPONENT_NAMES.get(array_type):
        array = array_type(values.size // len(names))
        for name, column in zip(names, values.reshape(-1, len(names)).T, strict=True):
            getattr(array, name)[:] = convert_to_imath(column, type(getattr(array, name)))
    elif dtype := _SCALAR_DTYPES.get(array_type):
        array = array_type(values.size)
        scalars: list[Any] = values.astype(dtype).ravel().tolist()
        for index, value in enumerate(scalars):
            array[index] = value
    else:
        array = array_type(values.size // np.asarray(array_type(1)).size)
        view = np.asarray(array)
        view[...] = values.reshape(view.shape)
    return array
