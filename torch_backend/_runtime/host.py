"""The runtime library, `csrc/runtime/torch.h`: the host of all CPU kernels, their threads, and the way in from Python.

It serves every instruction set, so a process has one: the first that it builds, or finds stored beside some kernels.
"""

import ctypes
import mmap
import os
from pathlib import Path

import torch

from torch_backend._emit.source import Source
from torch_backend._runtime.build import build, cpu_recipe
from torch_backend._runtime.library import Function, open_library
from torch_backend._target import allowed_cores, cpu_target, usable_cores
from torch_backend.errors import BuildError

SOURCE = Source("restride_runtime", '#include "runtime/torch.h"\n')
_METH_FASTCALL = 0x80
_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC.
_MASK_CORES = 1024  # In an affinity mask, as in `csrc/runtime/forked.h`.


class _MethodDef(ctypes.Structure):
    _fields_ = [("name", ctypes.c_char_p), ("call", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p)]


_new_builtin = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.POINTER(_MethodDef), ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


class Runtime:
    def __init__(self, binary: bytes) -> None:
        self.binary, self.library = binary, open_library(binary)
        # Each built-in function points into this for as long as it lives.
        self._method = _MethodDef(b"kernel", _address(self.library, "restride_call"), _METH_FASTCALL, None)
        start = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int)
        torch_library, advice = ctypes.CDLL(torch._C.__file__)._handle, getattr(mmap, "MADV_HUGEPAGE", 0)
        self._host = start(_address(self.library, "restride_torch_host"))(torch_library, advice)
        self.run = self.function(self.library, "restride_run")
        self.compare = self.function(self.library, "restride_compare")
        if _forked:
            self.note_fork()

    def note_fork(self) -> None:
        """A forked child may have OpenMP's pool without its threads, so the runtime starts its own on these cores."""
        mask = sum(1 << core for core in allowed_cores() if core < _MASK_CORES)
        self.library.restride_note_fork(mask.to_bytes(_MASK_CORES // 8, "little"))

    def function(self, library: ctypes.CDLL, name: str) -> Function:
        """A function of an array of words, as one of as many ints. Its `__self__` is its address."""
        return _new_builtin(self._method, _address(library, name), None)

    def attach(self, library: ctypes.CDLL) -> None:
        if not ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p)(_address(library, "restride_attach"))(self._host):
            raise BuildError("a kernel was built for another version of restride's runtime")


_loaded: list[Runtime] = []  # Threads that race may each add one. All use the first.


def runtime(stored: bytes | None = None) -> Runtime:
    """Raises BuildError if there is none yet, none is `stored`, and none can be built."""
    if not _loaded:
        if stored:
            _loaded.append(Runtime(stored))
        else:
            _loaded.extend(build(cpu_recipe(cpu_target("generic")), [SOURCE], lambda binary, _: Runtime(binary)))
        choose_threads()
    return _loaded[0]


def is_loaded() -> bool:
    return bool(_loaded)


def choose_threads() -> None:
    """Kernels use all of torch's pool, or none. It wakes as a whole, so threads left idle would spin away a quota."""
    if _loaded:
        _loaded[0].library.restride_set_serial(usable_cores() == 1)


def _address(library: ctypes.CDLL, name: str) -> int:
    try:
        return ctypes.cast(library[name], ctypes.c_void_p).value or 0
    except AttributeError as error:
        raise BuildError(f"a kernel's symbols are not exported ({error}): check the flags in CXX") from error


def _started_by_fork() -> bool:
    """Sees a fork that came before this module's import."""
    try:
        return bool(int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]) & _FORKED_WITHOUT_EXEC)
    except OSError:
        return False


def _note_fork() -> None:
    global _forked
    _forked = True
    if _loaded:
        _loaded[0].note_fork()


_forked = _started_by_fork()
if hasattr(os, "register_at_fork"):  # Windows has none, and the package must import there.
    os.register_at_fork(after_in_child=_note_fork)
