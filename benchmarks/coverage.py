"""Count the ops of PyTorch's OpInfo that restride leaves to eager on a CPU: `python -m benchmarks.coverage`.

Each op's first sample of several elements is traced and lowered, in float32 if it takes that. Nothing is built.
"""

import collections
import contextlib
import warnings
from unittest import mock

import torch

from torch_backend._capture import capture
from torch_backend._lower.translate import translate


def refusals(info):
    """Those of the op's ATen nodes, or None if there is no sample or no graph."""
    dtypes = info.supported_dtypes("cpu")
    dtype = next((each for each in (torch.float32, torch.int64, torch.complex64) if each in dtypes), None)
    samples = info.sample_inputs("cpu", dtype) if dtype else ()
    sample = next((x for x in samples if not isinstance(x.input, torch.Tensor) or x.input.numel() > 1), None)
    found = []

    def lower_only(module, *_):
        found.append(translate(module).refusals)
        raise NotImplementedError

    def backend(module, inputs):
        return capture.capture(module, inputs, capture.Options(), lambda outcome: None)

    torch._dynamo.reset()
    with mock.patch.object(capture, "compile_graph", lower_only), contextlib.suppress(Exception):
        torch.compile(lambda: info.op(sample.input, *sample.args, **sample.kwargs), backend=backend, fullgraph=True)()
    return found[0] if found else None


def main():
    from torch.testing._internal.common_methods_invocations import op_db

    warnings.simplefilter("ignore")
    kinds, causes = collections.Counter(), collections.defaultdict(list)
    for info in op_db:
        found = refusals(info)
        fallbacks = {str(refusal.node.target) for refusal in found or () if not refusal.is_library}
        kinds["not traced" if found is None else "fall back" if fallbacks else "library" if found else "fused"] += 1
        for op in fallbacks:
            causes[op].append(info.full_name)
    for op, names in sorted(causes.items()):
        print(f"{op}: {', '.join(names)}")
    print(f"Of {len(op_db)} ops:", ", ".join(f"{kind} {count}" for kind, count in kinds.most_common()))


if __name__ == "__main__":
    main()
