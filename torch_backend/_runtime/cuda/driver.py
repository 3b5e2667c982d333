"""The few calls of the CUDA driver that loading and launching need."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from ctypes import POINTER, byref, c_char_p, c_int, c_uint, c_void_p

from torch_backend.errors import RestrideError

LIBRARY = "libcuda.so.1"
_HANDLE = POINTER(c_void_p)

# Each returns a CUresult. The names are the library's, with the versions that cuda.h maps the plain names to.
SIGNATURES = {
    "cuInit": (c_uint,),
    "cuGetErrorName": (c_int, POINTER(c_char_p)),
    "cuGetErrorString": (c_int, POINTER(c_char_p)),
    "cuDeviceGet": (POINTER(c_int), c_int),
    "cuDevicePrimaryCtxRetain": (_HANDLE, c_int),
    "cuCtxGetCurrent": (_HANDLE,),
    "cuCtxPushCurrent_v2": (c_void_p,),
    "cuCtxPopCurrent_v2": (_HANDLE,),
    "cuModuleLoadData": (_HANDLE, c_void_p),
    "cuModuleGetFunction": (_HANDLE, c_void_p, c_char_p),
    "cuLaunchKernel": (c_void_p, *[c_uint] * 7, c_void_p, POINTER(c_char_p), _HANDLE),
}


class DriverError(RestrideError):
    pass


class Context:
    """A device's primary context, which is the one that torch uses."""

    def __init__(self, library: str, index: int) -> None:
        try:
            self._api = api = ctypes.CDLL(library)
        except OSError as error:
            raise DriverError(f"the CUDA driver cannot be loaded ({error})") from error
        for name, types in SIGNATURES.items():
            getattr(api, name).argtypes = types
        device, handle, doing = c_int(), c_void_p(), f"opening cuda:{index}"
        self.check(api.cuInit(0), doing)
        self.check(api.cuDeviceGet(byref(device), index), doing)
        self.check(api.cuDevicePrimaryCtxRetain(byref(handle), device), doing)
        self._handle = handle.value
        self._modules: dict[bytes, c_void_p] = {}

    def function(self, cubin: bytes, name: str) -> c_void_p:
        """Asking for a function loads it, so a launch under graph capture has nothing left to load."""
        function, doing = c_void_p(), f"loading kernel {name}"
        with self._current(doing):
            if cubin not in self._modules:
                module = c_void_p()
                self.check(self._api.cuModuleLoadData(byref(module), cubin), doing)
                self._modules[cubin] = module
            self.check(self._api.cuModuleGetFunction(byref(function), self._modules[cubin], name.encode()), doing)
        return function

    def launch(
        self, function: c_void_p, name: str, grid: tuple[int, int, int], threads: int, stream: int, argument: bytes
    ) -> None:
        """The driver copies `argument` before it returns."""
        api, current = self._api, c_void_p()
        api.cuCtxGetCurrent(current)
        if current.value == self._handle:
            result = api.cuLaunchKernel(function, *grid, threads, 1, 1, 0, stream, c_char_p(argument), None)
        else:  # A thread that has not used CUDA yet, or whose current device is another.
            with self._current(f"launching kernel {name}"):
                result = api.cuLaunchKernel(function, *grid, threads, 1, 1, 0, stream, c_char_p(argument), None)
        if result:
            self.check(result, f"launching kernel {name} with {grid} blocks of {threads} threads")

    def for_native_code(self) -> list[int]:
        """The fields of `Driver` in csrc/cuda/launch.h."""
        names = "cuCtxGetCurrent", "cuCtxPushCurrent_v2", "cuCtxPopCurrent_v2", "cuLaunchKernel"
        return [self._handle or 0, *(ctypes.cast(self._api[name], c_void_p).value or 0 for name in names)]

    @contextlib.contextmanager
    def _current(self, doing: str) -> Iterator[None]:
        self.check(self._api.cuCtxPushCurrent_v2(self._handle), doing)
        try:
            yield
        finally:
            self._api.cuCtxPopCurrent_v2(c_void_p())

    def check(self, result: int, doing: str) -> None:
        if result:
            name, text = c_char_p(), c_char_p()
            self._api.cuGetErrorName(result, byref(name))
            self._api.cuGetErrorString(result, byref(text))
            said = b": ".join(filter(None, (name.value, text.value))).decode() or f"code {result}"
            raise DriverError(f"CUDA error while {doing}: {said}")


context = functools.cache(Context)
