"""State that a graph cannot hold: a Python number, a list that grows, a tensor that takes the place of None.

Most of it is harmless, such as a table that is made in the first call. Running the model tells which is not.
"""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_backend._runtime.conform import PLAIN_TENSORS
from torch_backend._saved.model_state import Snapshot, restored
from torch_backend.errors import RestrideError


def require_no_effect(model: torch.nn.Module, general: Any, example: Any, unsaved: Collection[str]) -> None:
    """Raises RestrideError if forgetting the `unsaved` slots after each call, as a file would, changes a result.

    The calls go from the `general` example to one graph's `example` and back, since one may leave state for the other.
    """
    calls = [(general, 0.5), (example, 1.0), (example, 0.75), (general, 1.0)]  # Scaled, so a remembered input shows.
    expected = _results(model, calls, frozenset())
    forgetful = _results(model, calls[: len(expected)], frozenset(unsaved))
    if not _agree(forgetful, expected) or _reads_a_counter(model, example):
        raise RestrideError(
            f"restride: the model's results depend on {', '.join(sorted(unsaved))}, which it changes in a way that "
            "a file cannot hold. Keep state in a tensor with one owner and a fixed shape, or pass it in and return it"
        )


def give_the_same(model: torch.nn.Module, first: Any, second: Any) -> bool:
    """Whether two examples give the same results, and leave the same tensors in their arguments."""
    outcomes = []
    for example in (first, second):
        with _trial(model):
            args, kwargs = _scaled(example, 1.0)
            leaves = tree_leaves((model(*args, **kwargs), args, kwargs))
        outcomes.append([x for x in leaves if isinstance(x, torch.Tensor) and x.numel()])
    return _agree(*outcomes)


def _results(model: torch.nn.Module, calls: Sequence[tuple[Any, float]], forgotten: frozenset[str]) -> list[Any]:
    """Those of the calls before the first that fails."""
    results = []
    with _trial(model) as snapshot:
        for example, scale in calls:
            if (result := _call(model, example, scale)) is None:
                break
            results.append(result)
            snapshot.restore(forgotten)
    return results


def _agree(found: Any, expected: Any) -> bool:
    try:
        torch.testing.assert_close(found, expected, equal_nan=True)
    except AssertionError:
        return False
    return True


def _reads_a_counter(model: torch.nn.Module, example: Any) -> bool:
    """A number that changes in every call may matter only after many, as in `if self.step > warmup`."""
    with _trial(model):
        _call(model, example)
        snapshot = Snapshot(model)
        if _call(model, example) is None:
            return False
        counters = [slot for slot in snapshot.changes() if {type(slot.old), type(slot.new)} <= {int, float}]
        for slot in counters:
            snapshot.put(slot, _Unreadable())
        return bool(counters) and _call(model, example) is None


class _Unreadable:
    """Stands for a counter. It can be advanced, and any other use of it raises."""

    def _advanced(self, step: Any) -> Any:
        return self if isinstance(step, int | float | _Unreadable) else NotImplemented

    def _read(self, *_: Any) -> bool:
        raise TypeError("the counter was read")

    __add__ = __radd__ = __sub__ = __rsub__ = _advanced
    __bool__ = __eq__ = _read


def _call(model: torch.nn.Module, example: Any, scale: float = 1.0) -> list[Any] | None:
    """Copies of the tensors and numbers in the result, or None if the model raises."""
    args, kwargs = _scaled(example, scale)
    try:
        leaves = tree_leaves(model(*args, **kwargs))
    except Exception:
        return None
    return tree_map_only(torch.Tensor, torch.clone, [x for x in leaves if isinstance(x, torch.Tensor | int | float)])


@contextlib.contextmanager
def _trial(model: torch.nn.Module) -> Iterator[Snapshot]:
    """Calls within it leave no trace in the model, or in the random generator."""
    with restored(model) as snapshot, _values_restored(snapshot.tensors), torch.random.fork_rng(devices=[]):
        yield snapshot


def _scaled(example: Any, scale: float) -> Any:
    return tree_map_only(torch.Tensor, lambda x: x * scale if x.is_floating_point() else x.clone(), example)


@contextlib.contextmanager
def _values_restored(tensors: Collection[torch.Tensor]) -> Iterator[None]:
    """The tensors get copies of their memory for a while. Those that share memory still do."""
    copies: dict[int, torch.UntypedStorage] = {}
    dense = {id(x): x for x in tensors if type(x) in PLAIN_TENSORS and x.layout == torch.strided}
    originals = [(x, x.data, None if x.is_inference() else x._version) for x in dense.values() if not x.is_quantized]
    try:
        for x, data, _ in originals:
            storage = data.untyped_storage()
            if storage._cdata not in copies:
                copies[storage._cdata] = storage.clone()
            place = copies[storage._cdata], data.storage_offset(), data.shape, data.stride()
            with torch.inference_mode(data.is_inference()):
                x.data = data.new_empty(0).set_(*place)
        yield
    finally:
        for x, data, version in originals:
            x.data = data
            if version is not None:
                torch._C._autograd._unsafe_set_version_counter((x,), (version,))
