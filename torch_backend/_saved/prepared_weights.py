"""Prepare the weights as a build's kernels read them, and leave out of the file those that the panels hold whole."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_backend._ir.program import Fetch
from torch_backend._ops.weights import pack_panels
from torch_backend._runtime.script import Loader
from torch_backend._saved.compiled_variant import CompiledVariant
from torch_backend._saved.loaded_weights import WeightNumber, unpacked_block
from torch_backend._saved.weight_table import WeightTable, place_of


class _PackingWatcher(TorchFunctionMode):
    """`packed` has, for each call of `pack_panels`, its result, its weight and its groups."""

    def __init__(self) -> None:
        super().__init__()
        self.packed: list[tuple[torch.Tensor, torch.Tensor, int]] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function is pack_panels:
            given = inspect.signature(function).bind(*args, **(kwargs or {}))
            given.apply_defaults()
            self.packed.append((result, given.arguments["weight"], given.arguments["groups"]))
        return result


def prepare_weights(
    variants: Iterable[tuple[Mapping[str, Any], CompiledVariant]], table: WeightTable
) -> tuple[dict[Any, Any], dict[str, Any]]:
    """Each variant comes with its graph. Adds the results to `table`, and takes the packed blocks from its members.

    Returns the results as `LoadedWeights` takes them, and the manifest's description of those blocks.
    """
    prepared: dict[Any, Any] = {}
    pieces: dict[str, list[dict[str, Any]]] = defaultdict(list)
    needed: set[int] = set()
    for graph, variant in variants:
        program, loader = variant.executable.program, Loader(variant.executable, {})
        numbers = dict(zip(program.inputs[len(graph["symbols"]) :], graph["weights"], strict=False))
        needed.update(graph["weights"][position] for position in variant.weights_read)
        for cached in (each for step in program.steps if isinstance(step, Fetch) for each in step.results):
            preparation, sources = loader.preparation(cached), [numbers[x.variable] for x in cached.weights]  # type: ignore[union-attr]
            if (key := (preparation.recipe, *sources)) in prepared:
                continue
            with _PackingWatcher() as watcher:
                result = preparation.compute(*(table.tensors[number].detach() for number in sources))
            if not (preparation.is_portable and all(map(_is_plain, tree_leaves(result)))):
                needed.update(sources)
                continue
            name = f"{table.described[sources[0]]['name']}.prepared"
            prepared[key] = tree_map_only(torch.Tensor, _numberer(table, name), result)
            for panels, weight, groups in watcher.packed:
                if _is_expanded(weight):  # The panels could not be copied back into it.
                    continue
                if (block := table.block_of(weight)) and any(panels is each for each in tree_leaves(result)):
                    pieces[block].append({"panels": table.number(panels, name), "groups": groups, **place_of(weight)})
    for number in needed:
        pieces.pop(table.described[number]["block"], None)
    return prepared, _without_packed_blocks(table, pieces)


def _numberer(table: WeightTable, name: str) -> Callable[[torch.Tensor], WeightNumber]:
    return lambda x: WeightNumber(table.number(x, name))


def _is_expanded(x: torch.Tensor) -> bool:
    return any(n > 1 and stride == 0 for n, stride in zip(x.shape, x.stride(), strict=True))


def _is_plain(x: Any) -> bool:
    return isinstance(x, int) or (type(x) is torch.Tensor and x.layout == torch.strided and not x.is_quantized)


def _without_packed_blocks(table: WeightTable, pieces: Mapping[str, Sequence[Any]]) -> dict[str, Any]:
    packed = {}
    for name, own in pieces.items():
        described = {"bytes": len(table.members[name]), "pieces": own}
        if torch.equal(unpacked_block(described, table.tensors.__getitem__), table.members[name]):
            packed[name] = described
            del table.members[name]
    return packed
