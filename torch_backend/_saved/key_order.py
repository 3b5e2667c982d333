"""Whether a model reads the order of a dict's keys, or of its `**kwargs`. A graph has the example's order in it."""

import collections
import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from torch_backend._saved.model_export import ModelExport, export_model
from torch_backend._saved.trees import LeafPath, is_custom_node, sibling_groups

Permutation = Callable[[list[Any]], list[Any]]
# The first changes the order of every pair of keys, and the second the place of every key.
_PERMUTATIONS: tuple[Permutation, ...] = (lambda keys: keys[::-1], lambda keys: keys[1:] + keys[:1])
_DICTS = (dict, collections.OrderedDict, collections.defaultdict)


def ordered_groups(
    model: torch.nn.Module, example: Any, shapes: Any, exported: ModelExport, paths: Sequence[LeafPath]
) -> list[list[int]]:
    """Lists of inputs that must come in the example's order: none, if other orders export alike."""
    parameters = inspect.signature(model.forward).parameters
    named = {name for name, each in parameters.items() if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)}
    loose = [name for name in example[1] if name not in named]
    orders = [_key_orders(example)]
    for permutation in _PERMUTATIONS:
        rearrange = functools.partial(_rearranged, permutation, loose)
        if (order := _key_orders(rearrange(*example))) not in orders:
            orders.append(order)
            if not _exports_alike(model, example, shapes, rearrange, exported):
                return sibling_groups(paths, loose)
    return []


def _key_orders(example: Any) -> list[Any]:
    return [path for path, _ in pytree.tree_flatten_with_path(example)[0]]


def _rearranged(permutation: Permutation, loose: list[str], args: Any, kwargs: Any) -> tuple[Any, Any]:
    names = [*(name for name in kwargs if name not in loose), *permutation(loose)]
    return _permuted(permutation, args), {name: _permuted(permutation, kwargs[name]) for name in names}


def _permuted(permutation: Permutation, tree: Any) -> Any:
    def permute(mapping: Any) -> Any:
        result = mapping.copy()
        result.clear()
        result.update((key, _permuted(permutation, mapping[key])) for key in permutation([*mapping]))
        return result

    def is_leaf(x: Any) -> bool:
        """Rebuilding an object of a registered class may run ops."""
        return type(x) in _DICTS or (is_custom_node(x) and not _holds_a_dict(x))

    return pytree.tree_map(lambda x: permute(x) if type(x) in _DICTS else x, tree, is_leaf=is_leaf)


def _holds_a_dict(tree: Any) -> bool:
    return any(type(x) in _DICTS for x in pytree.tree_leaves(tree, lambda x: type(x) in _DICTS))


def _exports_alike(
    model: torch.nn.Module, example: Any, shapes: Any, rearrange: Callable[..., Any], exported: ModelExport
) -> bool:
    try:
        other = export_model(model, example, shapes, rearrange)
    except Exception:
        return False
    if _code(other.program) != _code(exported.program) or (other.results, other.edits) != (
        exported.results,
        exported.edits,
    ):
        return False
    pairs = itertools.zip_longest(other.program.constants.values(), exported.program.constants.values())
    return all(a is b or (a is not None and b is not None and torch.equal(a, b)) for a, b in pairs)


def _code(program: ExportedProgram) -> list[str]:
    return [part.code for part in program.graph_module.modules()]
