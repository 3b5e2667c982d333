"""The launcher, against the driver's own header and against a stand-in for its library."""

import ctypes
import random
import subprocess
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_char, c_char_p, c_int, c_int64, c_uint, c_void_p
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from cuda_support import data, permutation, require_nvcc
from fake_cuda import in_host_memory, traced_on_cuda
from support import Record
from torch._subclasses import FakeTensorMode

from torch_backend._capture.capture import capture
from torch_backend._emit.cuda import emit
from torch_backend._options import parse
from torch_backend._runtime import cuda, toolchain
from torch_backend._runtime.cuda import compilers, driver, emulator, runs
from torch_backend._runtime.cuda.launches import division_constants
from torch_backend._schedule.cuda import schedule
from torch_backend._symbolic.index import Size
from torch_backend._target import CudaTarget
from torch_backend.errors import BuildError, RestrideError

STREAM, CONTEXT = 0x7F00_0000_1230, 1 << 40
SHAPES = """
#include <cuda.h>
#include <type_traits>
// What ctypes must get right: 1 and 2 are int and unsigned, 3 is an opaque pointer, and 10 + n points to an n.
template <class T> constexpr int shape() {
  using Target = std::remove_cv_t<std::remove_pointer_t<T>>;
  if constexpr (!std::is_pointer_v<T>) return sizeof(T) != 4 ? 0 : std::is_same_v<T, unsigned> ? 2 : 1;
  else if constexpr (std::is_pointer_v<Target> || std::is_same_v<Target, int>) return 10 + shape<Target>();
  else return 3;
}
template <int...> struct List {};
template <class... A> List<shape<A>()...> shapes(CUresult (*)(A...));
constexpr bool same(const char* a, const char* b) { return *a == *b && (!*a || same(a + 1, b + 1)); }
#define TEXT(name) #name
#define SYMBOL(name) TEXT(name)
"""


def shape(kind):
    return {c_int: 1, c_uint: 2, c_void_p: 3, c_char_p: 3}.get(kind) or 10 + shape(kind._type_)


def test_calls_match_the_drivers_header(tmp_path):
    lines = [SHAPES]
    for symbol, kinds in driver.SIGNATURES.items():
        name, shapes = symbol.removesuffix("_v2"), ", ".join(str(shape(kind)) for kind in kinds)
        lines.append(f'static_assert(same(SYMBOL({name}), "{symbol}"));')
        lines.append(f"static_assert(std::is_same_v<decltype(shapes({name})), List<{shapes}>>);")
    (tmp_path / "calls.cpp").write_text("\n".join(lines))
    subprocess.run([require_nvcc(), "-std=c++17", "-c", "calls.cpp"], cwd=tmp_path, check=True)


class Recorded(ctypes.Structure):
    _fields_ = [
        *((name, c_int64) for name in ("launches", "modules", "context")),
        *(("grid", c_int64 * 3), ("block", c_int64 * 3), ("shared", c_int64), ("stream", c_int64)),
        *(("name", c_char * 64), ("argument", ctypes.c_ubyte * 256)),
    ]


@pytest.fixture(params=["native", "ctypes"])
def stand_in(request, tmp_path, monkeypatch):
    if request.param == "ctypes":
        monkeypatch.setattr(runs, "native_launcher", lambda: None)
    else:
        monkeypatch.setattr(driver.Context, "launch", None)
    path = str(tmp_path / "libcuda.so.1")
    text = Path(__file__).with_name("stand_in_driver.cpp")
    subprocess.run([*toolchain.cxx_command(("-shared", "-fPIC")), text, "-o", path], check=True)
    monkeypatch.setattr(driver, "LIBRARY", path)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: STREAM + index, raising=False)
    library = ctypes.CDLL(path)
    flags = {name: c_int.in_dll(library, name) for name in ("argument_bytes", "launch_error", "load_error")}
    return SimpleNamespace(library=library, recorded=Recorded.in_dll(library, "recorded"), **flags)


@pytest.fixture
def transposer(monkeypatch):
    """Loads a symbolic transpose on a device. The stand-in reads only a cubin's first bytes, so none is built."""
    monkeypatch.setattr(compilers, "cubins", lambda sources, _, load: [load(b"\x7fELF", s.name) for s in sources])
    scheduled = schedule(permutation((Size("m", 0, 64), Size("n", 0, 128)), (1, 0)), CudaTarget())
    source = emit(scheduled)

    def load(index):
        (launch,) = cuda.load([(scheduled, source)], CudaTarget(), torch.device("cuda", index))

        def call(out, x):
            given = {"out": out.data_ptr(), "x": x.data_ptr(), "m": x.shape[0], "n": x.shape[1]}
            words = [given[item.name] for item in (*scheduled.kernel.buffers, *scheduled.kernel.sizes)]
            return launch(*words)

        return call

    load.source = source
    return load


def current_context(stand_in):
    context = c_int64()
    stand_in.library.cuCtxGetCurrent(ctypes.byref(context))
    return context.value


@pytest.mark.parametrize("m, n, offset, variant", [(64, 128, 0, 0), (64, 128, 1, 1), (70, 33, 0, 1)])
def test_what_the_driver_is_given_computes_the_result(stand_in, transposer, m, n, offset, variant):
    source, seen = transposer.source, stand_in.recorded
    stand_in.argument_bytes.value = 8 * (2 + len(source.signatures[variant]))
    out, x = torch.zeros(n, m), data(m, n, offset=offset)
    assert transposer(0)(out, x) == 0
    assert (seen.name.decode(), seen.stream, seen.shared, seen.block[1:]) == (
        source.function(variant),
        STREAM,
        0,
        [1, 1],
    )
    ((function,),) = emulator.functions([(source, [source.function(variant)])])
    extents = [(t.data_ptr(), t.data_ptr(), t.data_ptr() + t.nbytes) for t in (out, x)]
    function.run(seen.grid, seen.block[0], bytes(seen.argument), extents)
    assert torch.equal(out, x.t())


def test_launches_use_the_tensors_device_from_any_thread(stand_in, transposer):
    first, second, seen = transposer(0), transposer(1), stand_in.recorded

    def work():
        for current in (0, CONTEXT):
            for index, call in enumerate((first, second)):
                call(torch.zeros(8, 8), data(8, 8))
                assert (seen.context, seen.stream) == (CONTEXT + index, STREAM + index)
                assert current_context(stand_in) == current
            stand_in.library.cuCtxPushCurrent_v2(c_void_p(CONTEXT))

    with ThreadPoolExecutor(1) as fresh:
        fresh.submit(work).result()
    assert (seen.launches, seen.modules, current_context(stand_in)) == (4, 2, 0)


def test_nothing_is_launched_for_empty_tensors(stand_in, transposer):
    assert transposer(0)(torch.zeros(8, 0), data(0, 8)) == 0
    assert stand_in.recorded.launches == 0


def test_a_driver_error_names_the_kernel(stand_in, transposer):
    stand_in.launch_error.value = 700
    with pytest.raises(RestrideError, match=rf"{transposer.source.name}_0 \(transpose\).*CUDA_ERROR_ILLEGAL_ADDRESS"):
        transposer(0)(torch.zeros(8, 8), data(8, 8))
    assert current_context(stand_in) == 0


def test_failing_to_load_is_a_build_error(stand_in, transposer, monkeypatch, tmp_path):
    stand_in.load_error.value = 1
    with pytest.raises(BuildError, match=f"loading kernel {transposer.source.name}.*code 200"):
        transposer(0)
    monkeypatch.setattr(driver, "LIBRARY", str(tmp_path / "absent.so"))
    with pytest.raises(BuildError, match="driver cannot be loaded"):
        transposer(0)


@pytest.mark.parametrize("bits", [32, 64])
def test_division_constants(bits):
    rng, top = random.Random(0), 2 ** (bits - 1) - 1
    for divisor in [*range(1, 70), top, top // 2 + 1, top // 2 + 2, *(rng.randrange(1, top) for _ in range(200))]:
        magic, shift = division_constants(divisor, bits).values()
        assert magic < 2**bits and shift < bits
        for n in (0, divisor - 1, divisor, top, top // divisor * divisor - 1, rng.randrange(top)):
            assert ((n * magic >> bits) + n) % 2**bits >> shift == n // divisor


def test_a_graph_of_cuda_tensors_and_cpu_scalars_compiles_and_loads(stand_in, monkeypatch):
    """Fake tensors stand in for a device's. The graph is compiled, built and loaded, but not run."""
    require_nvcc()
    gpu = SimpleNamespace(major=9, minor=0, multi_processor_count=132)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)

    def fn(x, scale, count):
        return torch.constant_pad_nd(x.t() * scale + count, (1, 1))

    def backend(module, inputs):
        capture(module, inputs, parse(None, {"strict": True}), record.outcomes.append)
        return module

    record = Record()
    with FakeTensorMode():
        x, scale, count = torch.empty(64, 96, device="cuda:0"), torch.empty(()), torch.empty((), dtype=torch.int64)
        torch.compile(fn, backend=backend)(x, scale, count)
    (code,) = record.kernels
    assert (len(code.kernel.buffers), len(code.kernel.sizes), stand_in.recorded.modules) == (2, 2, 1)


def test_a_run_of_launches_is_one_call_and_computes_the_result(stand_in, monkeypatch):
    """The stand-in hands each launch to the emulator. The run has an arena, scratch memory, and symbolic sizes."""
    gpu, empty = SimpleNamespace(major=9, minor=0, multi_processor_count=132), torch.empty
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
    monkeypatch.setattr(compilers, "cubins", lambda sources, _, load: [load(b"\x7fELF", s.name) for s in sources])

    def fn(x):
        return (x - x.mean(0)).softmax(1).cumsum(1).flip(1)

    (graph,) = traced_on_cuda(fn, torch.empty(40, 64), dynamic=True)[0].graphs
    assert len(graph.kernels) > 1 and graph.script.text.count("gpulaunches") == 1
    named = [
        (x.code.source, [x.code.source.function(n) for n in range(len(x.code.source.signatures))])
        for x in graph.kernels.values()
    ]
    built = {name: f for (_, names), some in zip(named, emulator.functions(named)) for name, f in zip(names, some)}
    seen, stand_in.argument_bytes.value = stand_in.recorded, 256

    @ctypes.CFUNCTYPE(None)
    def emulate():
        anywhere = [(pointer, 0, 2**62) for pointer in memoryview(bytes(seen.argument)).cast("Q")]
        built[seen.name.decode()].run(seen.grid, seen.block[0], bytes(seen.argument), anywhere)

    c_void_p.in_dll(stand_in.library, "on_launch").value = ctypes.cast(emulate, c_void_p).value
    monkeypatch.setattr(torch, "empty", lambda *shape, device=None, **options: empty(*shape, **options))
    run = in_host_memory(graph)
    for x in (data(40, 64), data(40, 64, offset=1), data(9, 301)):
        torch.testing.assert_close(run([*x.shape, x])[0], fn(x))
    assert seen.launches == 3 * len(graph.kernels) and seen.stream == STREAM
