"""What the binding needs of numpy or torch. Neither is imported until it is asked for."""

import abc
import ctypes
import math
import sys
from typing import Any, TypeAlias

from . import _abi as abi

Array: TypeAlias = Any
Shape: TypeAlias = tuple[int, ...]

# Both libraries use these names.
DTYPE_NAMES = {
    abi.QC_F64: "float64",
    abi.QC_F32: "float32",
    abi.QC_F16: "float16",
    abi.QC_BF16: "bfloat16",
    abi.QC_I8: "int8",
    abi.QC_U8: "uint8",
    abi.QC_I32: "int32",
    abi.QC_I64: "int64",
    abi.QC_E4M3: "float8_e4m3fn",
    abi.QC_E8M0: "float8_e8m0fnu",
}
# Bytes may stand for these, as they do in many files, and must in a library that lacks the type.
FLOAT8_CODES = (abi.QC_E4M3, abi.QC_E8M0)
DTYPE_CODES = {name: code for code, name in DTYPE_NAMES.items()}


def dtype_name(dtype: object) -> str:
    """Of a torch or numpy dtype, a numpy scalar type or a string."""
    return str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")


def shape_of(tensor: abi.qc_tensor) -> Shape:
    return tuple(tensor.shape[: tensor.rank])


def strides_of(tensor: abi.qc_tensor) -> Shape:
    """In elements."""
    shape = shape_of(tensor)
    if tensor.strides[0]:
        return tuple(tensor.strides[: tensor.rank])
    padded = (*shape[:-1], tensor.row_stride) if tensor.row_stride else shape
    return tuple(math.prod(padded[axis + 1 :]) for axis in range(len(shape)))


def _span(shape: Shape, strides: Shape) -> int:
    last = sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
    return last + 1 if all(shape) else 0


def span_of(tensor: abi.qc_tensor) -> int:
    """Elements from the first to the last."""
    return _span(shape_of(tensor), strides_of(tensor))


class Arrays(abc.ABC):
    kind: str  # for messages
    module: Any

    def has_dtype(self, code: int) -> bool:
        return code in FLOAT8_CODES or hasattr(self.module, DTYPE_NAMES[code])

    def dtype(self, code: int) -> Any:
        if not self.has_dtype(code):
            raise NotImplementedError("numpy has no bf16; use torch")
        return getattr(self.module, DTYPE_NAMES[code], self.module.uint8)

    def labelled(self, array: Array, code: int) -> Array:
        """Bytes or 8-bit floats that stand for `code`, in this library's dtype for it."""
        stands_for_it = dtype_name(array.dtype) in ("uint8", DTYPE_NAMES[code])
        return array.view(self.dtype(code)) if code in FLOAT8_CODES and stands_for_it else array

    def empty(self, tensor: abi.qc_tensor, device: object = "cpu") -> Array:
        return self.module.empty(shape_of(tensor), dtype=self.dtype(tensor.dtype))

    def view(self, tensor: abi.qc_tensor, memory: object, offset: int) -> Array:
        """The tensor's elements at `offset` of a buffer, which the view keeps alive."""
        count = span_of(tensor)
        if count == 0:
            return self.empty(tensor)
        dtype = self.dtype(tensor.dtype)
        flat = self.module.frombuffer(memory, dtype=dtype, count=count, offset=offset)
        return self.strided(flat, shape_of(tensor), strides_of(tensor))

    def borrow(self, tensor: abi.qc_tensor) -> Array:
        """A view of the library's own memory, which must never reach the user."""
        widest_element = 8
        memory = (ctypes.c_char * (span_of(tensor) * widest_element)).from_address(tensor.data or 0)
        return self.view(tensor, memory, 0)

    def copy_view(self, array: Array) -> Array:
        """A copy with the same strides, and the same values between its elements."""
        shape, strides = tuple(array.shape), self.strides_of(array)
        flat = self.strided(array, (_span(shape, strides),), (1,))
        return self.strided(self.copy(flat), shape, strides)

    def describe(self, name: str, array: Array) -> abi.qc_tensor:
        """For a contiguous array."""
        code = DTYPE_CODES.get(dtype_name(array.dtype))
        if code is None:
            raise TypeError(
                f"{name} has dtype {array.dtype}, which no format uses; convert it, or view packed "
                "words as int32"
            )
        if array.ndim > abi.QC_MAX_RANK:
            raise TypeError(
                f"{name} has rank {array.ndim}; reshape it to {abi.QC_MAX_RANK} or less"
            )
        return abi.qc_tensor(self.address(array), code, array.ndim, tuple(array.shape))

    @abc.abstractmethod
    def is_array(self, value: object) -> bool: ...

    @abc.abstractmethod
    def strided(self, flat: Array, shape: Shape, strides: Shape) -> Array: ...

    @abc.abstractmethod
    def strides_of(self, array: Array) -> Shape:
        """In elements."""

    @abc.abstractmethod
    def copy(self, array: Array) -> Array: ...

    @abc.abstractmethod
    def assign(self, to: Array, source: Array) -> None: ...

    @abc.abstractmethod
    def dense(self, array: Array, device: object = "cpu") -> Array:
        """Contiguous and aligned on that device; a copy only if it must be."""

    @abc.abstractmethod
    def address(self, array: Array) -> int: ...

    @abc.abstractmethod
    def device_of(self, array: Array) -> str: ...


ALIGNMENT = 16


class NumpyArrays(Arrays):
    kind = "numpy.ndarray"

    def __init__(self) -> None:
        import numpy

        self.module = numpy

    def is_array(self, value: object) -> bool:
        return isinstance(value, self.module.ndarray)

    def strided(self, flat: Array, shape: Shape, strides: Shape) -> Array:
        in_bytes = [step * flat.itemsize for step in strides]
        return self.module.lib.stride_tricks.as_strided(flat, shape, in_bytes)

    def strides_of(self, array: Array) -> Shape:
        return tuple(step // array.itemsize for step in array.strides)

    def copy(self, array: Array) -> Array:
        return array.copy()

    def assign(self, to: Array, source: Array) -> None:
        to[...] = source

    def dense(self, array: Array, device: object = "cpu") -> Array:
        ready = array.flags.c_contiguous and self.address(array) % ALIGNMENT == 0
        return array if ready else array.copy()

    def address(self, array: Array) -> int:
        return int(array.ctypes.data)

    def device_of(self, array: Array) -> str:
        return "cpu"


class TorchArrays(Arrays):
    kind = "torch.Tensor"

    def __init__(self) -> None:
        try:
            import torch
        except ModuleNotFoundError as cause:
            raise ImportError('torch is missing; install it, or pass arrays="numpy"') from cause
        self.module = torch

    def empty(self, tensor: abi.qc_tensor, device: object = "cpu") -> Array:
        return self.module.empty(shape_of(tensor), dtype=self.dtype(tensor.dtype), device=device)

    def is_array(self, value: object) -> bool:
        return isinstance(value, self.module.Tensor)

    def strided(self, flat: Array, shape: Shape, strides: Shape) -> Array:
        return flat.as_strided(shape, strides)

    def strides_of(self, array: Array) -> Shape:
        return tuple(array.stride())

    def copy(self, array: Array) -> Array:
        return array.detach().clone(memory_format=self.module.contiguous_format)

    def assign(self, to: Array, source: Array) -> None:
        to.copy_(source.detach())

    def dense(self, array: Array, device: object = "cpu") -> Array:
        moved = array.detach().to(device).resolve_neg()
        ready = moved.is_contiguous() and moved.data_ptr() % ALIGNMENT == 0
        return moved if ready else self.copy(moved)

    def address(self, array: Array) -> int:
        return int(array.data_ptr())

    def device_of(self, array: Array) -> str:
        return str(array.device)


LIBRARIES: dict[str, type[Arrays]] = {"torch": TorchArrays, "numpy": NumpyArrays}


def arrays_named(name: str) -> Arrays:
    if name not in LIBRARIES:
        raise ValueError(f'arrays must be "torch" or "numpy", not {name!r}')
    return LIBRARIES[name]()


def arrays_of(name: str, value: object) -> Arrays:
    """The library that `value`, the input called `name`, belongs to."""
    for module, library in LIBRARIES.items():
        if module in sys.modules and (arrays := library()).is_array(value):
            return arrays
    raise TypeError(f"{name} must be a torch tensor or a numpy array, not {type(value).__name__}")
