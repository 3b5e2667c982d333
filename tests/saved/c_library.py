"""A library from `python -m torch_backend library`, called through ctypes."""

import ctypes

import torch

from torch_backend.__main__ import main

CODES = {torch.int64: 0, torch.int32: 0, torch.uint8: 1, torch.float32: 2, torch.float64: 2, torch.bool: 6}
BAD_ARGUMENT, BAD_FILE, BAD_PROCESSOR, BAD_INPUT, BAD_VALUE = range(1, 6)


class DLTensor(ctypes.Structure):
    _fields_ = [
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    ]


class LibraryError(Exception):
    pass


def _described(x):
    shape, strides = ((ctypes.c_int64 * x.dim())(*each) for each in (x.shape, x.stride()))
    return DLTensor(x.data_ptr(), (1, 0), x.dim(), CODES[x.dtype], 8 * x.itemsize, 1, shape, strides, 0)


def _adopted(address):
    new = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
    return torch.from_dlpack(new(("PyCapsule_New", ctypes.pythonapi))(address, b"dltensor_versioned", None))


class Library:
    def __init__(self, folder, outputs=1, *flags):
        """From the saved file `folder / "model"`."""
        assert main(["library", str(folder / "model"), str(folder / "lib"), *flags]) == 0
        self.folder, self.outputs = folder / "lib", outputs
        self.native = ctypes.CDLL(str(self.folder / "libmodel.so"))
        self.native.model_error.restype = self.native.model_target.restype = ctypes.c_char_p

    def check(self, status):
        if status:
            raise LibraryError(status, self.native.model_error().decode())

    def load(self, threads=0, weights="model.weights"):
        return self._made(self.native.model_load, bytes(self.folder / weights), threads)

    def _made(self, function, *args):
        self.check(function(*args, ctypes.byref(handle := ctypes.c_void_p())))
        return Model(self, handle)


class Model:
    def __init__(self, library, handle):
        self._library, self._native, self._handle = library, library.native, handle
        self.target = self._native.model_target(handle).decode()

    def __call__(self, *inputs):
        tensors = [torch.as_tensor(x) for x in inputs]
        given, made = (DLTensor * len(inputs))(*map(_described, tensors)), (ctypes.c_void_p * self._library.outputs)()
        self._library.check(self._native.model_run(self._handle, given, len(given), made, len(made)))
        results = tuple(map(_adopted, made))
        return results[0] if len(results) == 1 else results

    def fresh(self):
        return self._library._made(self._native.model_fresh, self._handle)

    def fork(self):
        return self._library._made(self._native.model_fork, self._handle)

    def __del__(self):
        self._native.model_free(self._handle)
