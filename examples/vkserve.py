"""A ctypes binding of enough of the C API to run models on numpy arrays. src/capi/vkserve.h has the rest."""

import ctypes
import json
from ctypes import POINTER, byref, c_char_p, c_int32, c_int64, c_size_t, c_uint64, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Option = str | int | float | bool
# The C API numbers these types from 1.
DTYPES = [np.dtype(name) for name in ("float32", "float16", "int64", "int32", "int8", "uint8", "bool")]


class Tensor(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("name", c_char_p),
        ("dtype", c_int32),
        ("rank", c_int32),
        ("shape", POINTER(c_int64)),
        ("data", c_void_p),
        ("bytes", c_size_t),
    )


class Error(Exception):
    """`status` is a name such as VKS_NOT_FOUND."""

    def __init__(self, status: str, message: str) -> None:
        super().__init__(message)
        self.status = status


class Library:
    """The shared library. ctypes releases the GIL in each call, so Python threads run models in parallel."""

    def __init__(self, path: Path) -> None:
        self.functions = ctypes.CDLL(str(path))
        self.functions.vks_last_error.restype = c_char_p
        self.functions.vks_status_name.restype = c_char_p

    def call(self, name: str, *arguments: Any) -> None:
        encoded = [argument.encode() if isinstance(argument, str) else argument for argument in arguments]
        if status := self.functions[name](*encoded):
            raise Error(self.functions.vks_status_name(status).decode(), self.functions.vks_last_error().decode())

    def make(self, name: str, *arguments: Any, **options: Option) -> "Handle":
        """Calls a function whose last argument gets a handle, and sets options on that."""
        handle = Handle(self)
        self.call(name, *arguments, byref(handle._as_parameter_))
        for key, value in options.items():
            self.call("vks_set", handle, key, value if isinstance(value, str) else json.dumps(value))
        return handle


class Handle:
    """A handle may be closed, garbage-collected or leaked, in any order with other handles."""

    def __init__(self, library: Library) -> None:
        self.library = library
        self._as_parameter_ = c_uint64()
        self._release = library.functions.vks_release

    def close(self) -> None:
        if self._as_parameter_:
            self._release(self._as_parameter_)
            self._as_parameter_.value = 0

    __del__ = close

    def stats(self) -> Any:
        report = self.library.make("vks_stats", self)
        text = c_char_p()
        self.library.call("vks_report_text", report, "", byref(text))
        return json.loads(text.value or b"")

    def tensors(self, side: str) -> list[Tensor]:
        """Lists the tensors of `side`, which is "input" or "output". The tensors point into this handle."""
        count = c_size_t()
        self.library.call(f"vks_{side}_count", self, byref(count))
        tensors = [Tensor(ctypes.sizeof(Tensor)) for _ in range(count.value)]
        for index, tensor in enumerate(tensors):
            self.library.call(f"vks_{side}", self, c_size_t(index), byref(tensor))
        return tensors


class Model:
    def __init__(self, handle: Handle) -> None:
        self.handle = handle
        self.inputs: list[str] = [tensor.name.decode() for tensor in handle.tensors("input")]

    def infer(self, inputs: dict[str, NDArray[Any]], **options: Option) -> dict[str, NDArray[Any]]:
        library = self.handle.library
        request = library.make("vks_request_new", **options)
        for name, given in inputs.items():
            array = np.asarray(given, order="C")
            if array.dtype not in DTYPES:
                raise TypeError(f'input "{name}" is {array.dtype}; give one of {", ".join(map(str, DTYPES))}')
            dtype = DTYPES.index(array.dtype) + 1
            shape = (c_int64 * array.ndim)(*array.shape)
            fields = (name.encode(), dtype, array.ndim, shape, array.ctypes.data, array.nbytes)
            library.call("vks_request_input", request, byref(Tensor(ctypes.sizeof(Tensor), *fields)))
        outputs = library.make("vks_infer", self.handle, request)
        return {tensor.name.decode(): copy(tensor) for tensor in outputs.tensors("output")}


class Engine:
    def __init__(self, library: Library, **options: Option) -> None:
        self.handle = library.make("vks_start", library.make("vks_options_new", **options))

    def load(self, name: str, path: Path, **options: Option) -> Model:
        library = self.handle.library
        spec = library.make("vks_spec_from_file", str(path), **options)
        return Model(library.make("vks_load", self.handle, name, spec))

    def unload(self, name: str) -> None:
        self.handle.library.call("vks_unload", self.handle, name)


def copy(tensor: Tensor) -> NDArray[Any]:
    array = np.empty(tensor.shape[: tensor.rank], DTYPES[tensor.dtype - 1])
    ctypes.memmove(array.ctypes.data, tensor.data, tensor.bytes)
    return array
