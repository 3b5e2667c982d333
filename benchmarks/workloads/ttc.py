"""The 57 transposes of the TTC and HPTT papers, about 200 MB each."""

import functools
import json
from pathlib import Path

import torch


def transpose(n, perm, size):
    return lambda x: x.permute(perm).contiguous(), (torch.rand(size[0] * n, *size[1:]),)


WORKLOADS = {
    f"transpose_{number:02}_{''.join(map(str, case['perm']))}": functools.partial(transpose, **case)
    for number, case in enumerate(json.loads(Path(__file__).with_name("ttc_transposes.json").read_text()), 1)
}
