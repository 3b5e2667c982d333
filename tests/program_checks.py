"""Run random programs through the compiler, with every tensor next to a page that faults."""

import ctypes
import itertools
import mmap
import random
from unittest import mock

import sympy
import torch
import torch.nn.functional as F
from random_programs import generate
from support import agrees_on_calls, assert_values, duplicate
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import eval_guards, fx_placeholder_vals

from torch_backend._capture import retarget
from torch_backend._capture.autograd import DECOMPOSITIONS
from torch_backend._compile import compile_graph
from torch_backend._context import Context
from torch_backend._lower.precision import narrow
from torch_backend._lower.translate import translate
from torch_backend._ops import whole
from torch_backend._options import Options
from torch_backend._runtime import script

_protect = ctypes.CDLL(None).mprotect
_protect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def fenced(shape, strides, dtype, at_end):
    """A tensor of junk whose last byte (or first) touches an inaccessible page."""
    if 0 in shape:
        return torch.empty_strided(shape, strides, dtype=dtype)
    size = (1 + sum((n - 1) * stride for n, stride in zip(shape, strides))) * dtype.itemsize
    room = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = mmap.mmap(-1, room + 2 * mmap.PAGESIZE, mmap.MAP_PRIVATE)
    start = ctypes.addressof(ctypes.c_char.from_buffer(pages))
    assert _protect(start, mmap.PAGESIZE, 0) == _protect(start + mmap.PAGESIZE + room, mmap.PAGESIZE, 0) == 0
    flat = torch.frombuffer(pages, dtype=torch.uint8, count=size, offset=mmap.PAGESIZE + (room - size) * at_end)
    return flat.fill_(1 if dtype == torch.bool else 0x4D).view(dtype).as_strided(shape, strides)


def _pad(x, widths, mode="constant", value=None):
    return whole.circular_pad(x, widths) if mode == "circular" else torch._C._nn.pad(x, widths, mode, value)


def _resize(x, **how):
    return retarget._interpolate(x, **how, dtype=x.dtype)


def traced(fn, args, symbolic=False):
    """The functional ATen graph that AOTAutograd would give, at a fraction of its cost."""
    mode = "symbolic" if symbolic else "fake"
    with mock.patch.multiple(F, pad=_pad, interpolate=_resize):
        module = make_fx(torch.func.functionalize(fn), DECOMPOSITIONS, tracing_mode=mode)(*duplicate(args, "cpu"))
    module.graph.eliminate_dead_code()
    return module


def narrow_translation(fn, args, precision, target):
    """For a function of one input and then its weights."""
    module, options = traced(fn, args), Options(precision=precision)
    narrow(module, module.graph.find_nodes(op="placeholder")[1:], options)
    return translate(module, Context(options, {torch.device("cpu"): target}), frozenset(range(1, len(args))))


def calls_of(program, seed, count):
    """Arguments for the program's own sizes, and then for others."""
    rng = random.Random(seed)
    sizes = [program.sizes, *(program.other_sizes(rng) for _ in range(count - 1))]
    return [args for args in map(program.arguments, sizes) if args is not None]


def assert_agree(program, got, expected):
    try:
        assert_values(got, expected, 2e-4)
    except AssertionError as error:
        raise AssertionError(f"{error}\n{program}") from None


def _fenced_runner(module):
    """Runs the compiled graph twice, to fence both ends: natively, and then as under the profiler, where arenas are
    tensors too. Yields the results and the arguments after each run."""
    at_end = False

    def allocate(shape, strides, dtype):
        return fenced(shape, strides, dtype, at_end)

    fencing = mock.patch.dict(script.HELPERS, empty=allocate, empty_large=allocate)
    with fencing:
        compiled = compile_graph(module, Context(Options(strict=True)))

    def run(args):
        nonlocal at_end
        for at_end in (False, True):
            ours = [allocate(x.shape, x.stride(), x.dtype).copy_(x) for x in args]
            with fencing, mock.patch("torch.autograd.profiler._is_profiler_enabled", at_end):
                results = compiled.run(list(ours))
            yield results, ours

    return run


def _pieces(items, counts):
    items = iter(items)
    return [list(itertools.islice(items, count)) for count in counts]


def check_static(seeds, large=False, generate=generate):
    """All the programs make one graph, so that they share a build."""
    programs = [generate(seed, large) for seed in seeds]
    functions, calls = [p.function for p in programs], [p.arguments(p.sizes) for p in programs]
    inputs, outputs = [len(args) for args in calls], [len(p.outputs) for p in programs]

    def together(*args):
        return [result for fn, own in zip(functions, _pieces(args, inputs)) for result in fn(*own)]

    args = [x for own in calls for x in own]
    run, theirs = _fenced_runner(traced(together, args)), duplicate(args, "cpu")
    expected = list(zip(_pieces(together(*theirs), outputs), _pieces(theirs, inputs)))
    for got, ours in run(args):
        for program, mine, eagers in zip(programs, zip(_pieces(got, outputs), _pieces(ours, inputs)), expected):
            assert_agree(program, mine, eagers)


def _admits(module, args):
    """`eval_guards` overlooks that sizes equal in tracing share a symbol, and the guards after one with `or`."""
    pairs = [
        (sympy.sympify(size), n)
        for example, x in zip(fx_placeholder_vals(module), args)
        for size, n in zip((*example.shape, *example.stride()), (*x.shape, *x.stride()))
    ]
    values = {size: sympy.Integer(n) for size, n in pairs if size.is_Symbol}
    if not (all(size.xreplace(values) == n for size, n in pairs) and eval_guards(module, *args)):
        return False
    guards = fx_placeholder_vals(module)[0].fake_mode.shape_env.guards
    return all(guard.expr.xreplace(values) != sympy.false for guard in guards)


def check_symbolic(seed, large=False, generate=generate):
    """One compile serves each set of sizes that the trace's guards admit. Returns how many that was."""
    program = generate(seed, large)
    fn, calls = program.function, calls_of(program, seed, 6)
    try:
        module = traced(fn, calls[0], symbolic=True)
    except RuntimeError:  # Torch's symbolic shapes refuse a few programs that eager runs.
        return 0
    calls = calls[:1] + [args for args in calls[1:] if _admits(module, args)]
    run = _fenced_runner(module)
    for args in calls:
        theirs = duplicate(args, "cpu")
        expected = fn(*theirs)
        for got, ours in run(args):
            assert_agree(f"{program}\nshapes: {[list(x.shape) for x in args]}", (got, ours), (expected, theirs))
    return len(calls)


def check_compiled(seed, dynamic, large=False):
    """Through torch.compile, where strides and aliasing must be eager's too."""
    program = generate(seed, large)
    try:
        agrees_on_calls(program.function, calls_of(program, seed, 2 if dynamic else 1), dynamic=dynamic, tolerance=2e-4)
    except AssertionError as error:
        raise AssertionError(f"{error}\n{program}") from None
