"""Time a saved model's first result in a new process with no compiler, beside ONNX Runtime's.

The time runs from importing the runtime to the result, with the file in the page cache. Importing torch is not counted
for either, though only restride needs it. The models are downloaded.
"""

import os
import statistics
import sys
import tempfile
import time

import torch

RUNTIMES = ("onnxruntime", "restride")


def add_arguments(parser):
    """The common ones are all."""


def run(options):
    import torch_backend
    from benchmarks import architectures, common, restart, runtimes

    def measure(build):
        model, x = runtimes.built(build)
        with tempfile.TemporaryDirectory() as folder:
            torch.save((x, model(x)), f"{folder}/call")
            runtimes.export_onnx(model, x, f"{folder}/onnxruntime")
            torch_backend.save(model, x, f"{folder}/restride")
            variables = common.caches_in(folder) | {"PATH": "", "OMP_PROC_BIND": "false", "ORT_DISABLE_TELEMETRY": "1"}
            turns = [[restart.in_new_process("saved", [r, folder], variables) for r in RUNTIMES] for _ in range(3)]
        return {"seconds": dict(zip(RUNTIMES, map(statistics.median, zip(*turns))))}

    table = common.Table(options, {f"{name} s": common.cell("seconds", name, 1, 2) for name in RUNTIMES})
    table.fill({build.__name__: build for build in architectures.DEPLOYED}, measure)
    return table.finish({})


def first_result(runtime, folder):
    x, expected = torch.load(os.path.join(folder, "call"))
    start = time.perf_counter()
    if runtime == "restride":
        import torch_backend

        got = torch_backend.load(os.path.join(folder, runtime))(x)
    else:
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        session = onnxruntime.InferenceSession(os.path.join(folder, runtime), providers=["CPUExecutionProvider"])
        got = session.run(None, {"x": x.numpy()})[0]
    seconds = time.perf_counter() - start
    assert (torch.as_tensor(got) - expected).norm() < 1e-4 * expected.norm()
    return seconds


if __name__ == "__main__":
    print(first_result(*sys.argv[1:]))
