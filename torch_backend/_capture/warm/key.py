"""The key of one of Dynamo's graphs: everything on which the compiled code depends.

Only what is known to be safe gets a key. Anything else raises `Rejected`, and is compiled in each process.
"""

import enum
import functools
import inspect
import operator
import os
import types
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch._functorch import config as autograd_config
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental import _config as symbolic_config
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import attention
from torch.utils._pytree import tree_leaves

from torch_backend._capture.kept_weights import KEPT
from torch_backend._capture.pt2e import is_torchs_pt2e_op
from torch_backend._capture.warm.size_guards import SizeGuards, spelled
from torch_backend._capture.warm.subclasses import code_behind, is_known_subclass, plain_data
from torch_backend._capture.warm.torch_functions import torch_functions
from torch_backend._ops.overrides import overrides
from torch_backend._options import Options
from torch_backend._runtime.cache import make_key
from torch_backend._runtime.conform import PLAIN_TENSORS
from torch_backend._runtime.identity import builder, processor
from torch_backend._runtime.settings import tuning_seconds
from torch_backend._target import target_for
from torch_backend.errors import Rejected

_TORCH = os.path.dirname(torch.__file__) + os.sep
_NAMESPACES = ("aten", "prims", "restride", "quantized", "mkldnn", "_c10d_functional")
_NATIVE = (types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType, type)
_NATIVE_MODULES = ("torch", "_operator", "math", "builtins")
# Dynamo has traced all the code that these run into subgraphs.
_WITH_SUBGRAPHS = """
    cond while_loop scan associative_scan map_impl flex_attention tag_activation_checkpoint autograd_function_apply
    wrap_with_autocast wrap_with_set_grad_enabled
""".split()
_LITERALS = (
    *(type(None), type(...), bool, int, float, complex, str),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, attention.SDPBackend),
)
_FROM_TRACING = ("force_non_lazy_backward_lowering", "force_autograd_cache", "bundled_autograd_cache")


def graph_key(module: fx.GraphModule, inputs: Sequence[Any], options: Options, guards: SizeGuards) -> str:
    context = torch._guards.TracingContext.try_get()
    if context is None or context.fakify_first_call or context.ddp_optimizer_ctx:
        raise Rejected("it is not a whole graph of Dynamo's")
    if [*module.parameters(), *module.buffers()] or hasattr(module, "saved_tensors_hooks_pack_0"):
        raise Rejected("it holds tensors or hooks")
    examples = [node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder")]
    return make_key(
        environment(options),
        *gpus(module),
        *_inputs(inputs, examples),
        *code_behind({type(x) for x in inputs if is_known_subclass(type(x))}),
        *guards.assumed(),
        *_nodes(module),
    )


def gpus(module: fx.GraphModule) -> list[str]:
    """A graph may make tensors on a GPU although its inputs are all on the CPU."""
    nodes = [node for each in module.modules() if isinstance(each, fx.GraphModule) for node in each.graph.nodes]
    values = tree_leaves([node.meta.get("example_value", node.meta.get("val")) for node in nodes])
    devices = {x.device for x in values if isinstance(x, torch.Tensor) and x.is_cuda}
    return sorted(f"{device} {target_for(device)}" for device in devices)


def environment(options: Options) -> str:
    """Our source, the machine, the options, and the global state that tracing and lowering read."""
    if torch._C._functorch.peek_interpreter_stack() is not None or torch._C._len_torch_dispatch_stack():
        raise Rejected("a torch.func transform or a dispatch mode is active")
    modes = torch.overrides._get_current_function_mode_stack()
    if not all(type(mode) is torch.utils._device.DeviceContext for mode in modes):
        raise Rejected("a torch function mode is active")
    if replaced := overrides():
        raise Rejected(f"{next(iter(replaced)).op} has a kernel or an autocast rule that is not torch's")
    cuda, mkldnn, cudnn = torch.backends.cuda, torch.backends.mkldnn, torch.backends.cudnn
    state = [
        *(builder(), processor(), target_for(torch.device("cpu")), os.environ.get("CXX"), options),
        torch.backends.cpu.get_cpu_capability(),  # It settles how torch packs weights of four bits.
        options.max_autotune and tuning_seconds(),
        *(torch.compiler.config.cache_key_tag, torch.get_default_dtype(), [mode.device for mode in modes]),
        *(torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch._C._is_view_replay_enabled()),
        *(torch.autograd.forward_ad._current_level, torch._C._is_torch_function_enabled()),
        [(torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)) for device in ("cpu", "cuda")],
        *(torch.is_autocast_cache_enabled(), torch.get_deterministic_debug_mode(), torch.get_num_threads()),
        torch.utils.deterministic.fill_uninitialized_memory,  # type: ignore[attr-defined]
        *(attention._cur_sdpa_kernel_backends(with_priority=True), cuda.fp16_bf16_reduction_math_sdp_allowed()),
        *(mkldnn.enabled, cudnn.enabled, cudnn.deterministic, torch.backends.opt_einsum.enabled),
        [op.fp32_precision for op in (mkldnn.matmul, mkldnn.conv, cuda.matmul, cudnn.conv)],  # type: ignore[attr-defined]
        *_settings(autograd_config),
        *_settings(symbolic_config),
        *torch_functions(),
    ]
    return repr(state)


def _settings(config: Any) -> Iterator[str]:
    for name, value in sorted(config.get_config_copy().items()):
        if name not in _FROM_TRACING:
            yield f"{name}={_text(value, {})}"


def _unwrapped(inputs: Sequence[Any], examples: Sequence[Any]) -> Iterator[tuple[Any, Any]]:
    """Each input with its traced value. A known subclass gives its description, and then the tensors inside it."""
    for given, x in zip(inputs, examples, strict=True):
        if not is_known_subclass(type(given)) or type(x) is not type(given):
            yield given, x
            continue
        names, data = given.__tensor_flatten__()
        layout = *x.shape, *x.stride(), x.storage_offset(), given.dtype, given.device
        traits = given.requires_grad, given.is_leaf, given.is_inference(), isinstance(given, torch.nn.Parameter)
        static = getattr(given, "_dynamo_static_input_type", None)
        yield None, (type(given).__name__, layout, traits, static, names, plain_data(data))
        yield from _unwrapped(*([getattr(outer, name) for name in names] for outer in (given, x)))


def _inputs(inputs: Sequence[Any], examples: Sequence[Any]) -> Iterator[str]:
    first: dict[Any, int] = {}  # The first input that is this tensor, has this base, or has this memory.
    for n, (given, x) in enumerate(_unwrapped(inputs, examples)):
        if not isinstance(x, torch.Tensor):
            yield _text(x, {})
            continue
        if type(given) not in PLAIN_TENSORS or type(x) is not FakeTensor:
            raise Rejected(f"an input is a {type(given).__name__}, whose code may change")
        if given.layout != torch.strided or given.is_nested or given.is_quantized:
            raise Rejected("an input is not a dense tensor")
        kin = id(given), ("base", id(given if given._base is None else given._base))
        sharing = [first.setdefault(each, n) for each in (*kin, StorageWeakRef(given.untyped_storage()))]
        real, traced = ([*t.shape, *t.stride(), t.storage_offset()] for t in (given, x))
        static = all(isinstance(number, int) for number in traced)
        if not static and real != [number if isinstance(number, int) else number.node.hint for number in traced]:
            raise Rejected("the graph changes the sizes of an input")
        traits = given.requires_grad, given.is_leaf, given.is_inference(), given.is_conj(), given.is_neg()
        more = given._base is None, given._is_zerotensor(), getattr(given, "_dynamo_static_input_type", None)
        gradient = getattr(given, "grad_dtype", None) if given.is_leaf else None
        yield _text((real if static else traced, x.item_memo, given.dtype, gradient, given.device, sharing), {})
        yield f"{type(given).__name__} {traits} {more}"


def _nodes(module: fx.GraphModule) -> Iterator[str]:
    if "_checkpoint_context_fn" in module.meta:
        raise Rejected("a checkpoint has a policy, whose code may change")
    positions: dict[fx.Node, int] = {}
    for node in module.graph.nodes:
        positions[node] = len(positions)
        if node.op == "get_attr" and isinstance(body := operator.attrgetter(node.target)(module), fx.GraphModule):
            yield from ("(", *_nodes(body), ")")
            continue
        if node.op in ("get_attr", "call_module"):
            raise Rejected(f"it holds the object {node.target}")
        target = "" if node.op in ("placeholder", "output") else _callee(node.target, _receiver(node))
        notes = [node.meta.get(name) for name in ("custom", "recompute", "ac_graph_id", KEPT)]
        notes.append(node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))
        yield f"{node.op} {target} {_text((node.args, node.kwargs, notes), positions)}"


def _text(x: Any, positions: dict[fx.Node, int]) -> str:
    if isinstance(x, fx.Node):
        return f"%{positions[x]}"
    if type(x) in _LITERALS:
        return repr(x)
    if isinstance(x, torch.SymInt | torch.SymFloat | torch.SymBool):
        return spelled(x.node._expr)
    if isinstance(x, list | tuple | slice | dict):
        return f"{type(x).__name__}({', '.join(_text(item, positions) for item in _items(x))})"
    if isinstance(x, set | frozenset):
        return f"set({sorted(_text(item, positions) for item in x)})"
    if isinstance(x, enum.Enum) and type(x).__module__.startswith("torch."):
        return str(x)
    if callable(x):
        return _callee(x)
    raise Rejected(f"it holds a {type(x).__name__}")


def _items(x: Any) -> Any:
    if isinstance(x, slice):
        return x.start, x.stop, x.step
    return x.items() if isinstance(x, dict) else x


def _receiver(node: fx.Node) -> type:
    """Whose method the node would call. `round` of a symbolic size is one of `SymFloat`."""
    first = node.args[0] if node.args else None
    kind = type(first.meta.get("example_value")) if isinstance(first, fx.Node) else None
    return kind if kind in (torch.SymInt, torch.SymFloat, torch.SymBool) else torch.Tensor


def _callee(target: Any, receiver: type = torch.Tensor) -> str:
    """A method goes by its name. It is looked up each time, since a program can replace it or register a kernel."""
    if isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket) and is_torchs_pt2e_op(target):
        return f"ops.{target}"
    return _function(inspect.getattr_static(receiver, target, None) if isinstance(target, str) else target)


@functools.lru_cache(1 << 10)
def _function(target: Any) -> str:
    """A name for a function whose meaning torch's version and ours settle."""
    if isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        is_fixed, name = str(target).partition(".")[0] in _NAMESPACES, f"ops.{target}"
    elif isinstance(target, torch._ops.HigherOrderOperator):
        is_fixed, name = target.name() in _WITH_SUBGRAPHS, f"ops.{target.name()}"
    elif isinstance(target, types.FunctionType):
        file = target.__code__.co_filename
        is_fixed = file.startswith(_TORCH) and not file.startswith(_TORCH + "_dynamo")
        cells = [cell.cell_contents for cell in target.__closure__ or ()] if is_fixed else []
        name = f"{target.__module__}.{target.__qualname__}{_text([x for x in cells if x is not target], {})}"
    elif isinstance(target, _NATIVE):
        owner = getattr(target, "__objclass__", target).__module__ or ""
        is_fixed = owner.partition(".")[0] in _NATIVE_MODULES and not owner.startswith("torch._dynamo")
        name = f"{owner}.{target.__qualname__}"
    else:
        is_fixed, name = False, ""
    if not is_fixed:
        raise Rejected(f"it calls {name or target}, whose code may change")
    return name
