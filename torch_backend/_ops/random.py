"""Dropout's randomness in two steps: a seed drawn from torch's generator, and a mask that is a pure function of it.

Only the seed has to be drawn in eager, or kept for the backward pass. The mask fuses, and can be computed again.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_ROUNDS = 13  # The fewest for which the authors of Random123 know of no statistical flaw.
_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)


def threefry(key: Sequence[Any], counter: Sequence[Any]) -> tuple[Any, Any]:
    """Threefry-2x32 on int32 words, which may be tensors or a kernel's expressions."""
    keys = (key[0], key[1], key[0] ^ key[1] ^ 0x1BD11BDA)
    a, b = counter[0] + keys[0], counter[1] + keys[1]
    for done in range(1, _ROUNDS + 1):
        turn = _ROTATIONS[(done - 1) % 8]
        a = a + b
        b = ((b << turn) | ((b >> (32 - turn)) & ((1 << turn) - 1))) ^ a
        if done % 4 == 0:
            a, b = a + keys[done // 4 % 3], b + (keys[(done // 4 + 1) % 3] + done // 4)
    return a, b


def is_drawn(word: Any, probability: float) -> Any:
    """True for this share of all int32 words."""
    count = round(probability * 2**32)
    return word <= count - 1 - 2**31 if count else word < -(2**31)


def random_word(key: Sequence[Any], position: Any, in_pairs: bool, where: Any) -> Any:
    """The word for an int32 or int64 position. `in_pairs`, two neighbours share a draw, and each takes one word.

    That halves the work where a thread has both, as on a GPU. In a CPU's vector they would be two lanes.
    """
    count = position & -2 if in_pairs else position
    high = (count >> 32).to(torch.int32) if count.dtype == torch.int64 else 0
    first, second = threefry(key, (count.to(torch.int32), high))
    return where((position & 1).eq(0), first, second) if in_pairs else first


def _seed(device: torch.device) -> Tensor:
    return torch.randint(-(2**31), 2**31, (2,), dtype=torch.int32, device=device)


def _mask(seed: Tensor, size: Sequence[int], probability: float) -> Tensor:
    position = torch.arange(math.prod(size), device=seed.device).reshape(size)
    return is_drawn(random_word(seed.unbind(), position, not seed.is_cpu, torch.where), probability)


_library = torch.library.Library("restride", "FRAGMENT")
_library.define("random_seed(Device device) -> Tensor", tags=(torch.Tag.nondeterministic_seeded,))
_library.define("random_mask(Tensor seed, SymInt[] size, float probability) -> Tensor")
_library.impl("random_seed", _seed, "CompositeExplicitAutograd")
_library.impl("random_mask", _mask, "CompositeExplicitAutograd")
random_seed = torch.ops.restride.random_seed.default
random_mask = torch.ops.restride.random_mask.default
torch.library.register_fake(random_seed, lambda device: torch.empty(2, dtype=torch.int32, device=device), lib=_library)
torch.library.register_fake(random_mask, lambda seed, size, _: seed.new_empty(size, dtype=torch.bool), lib=_library)
