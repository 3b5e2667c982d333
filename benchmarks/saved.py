"""Time a saved model's first result in a new process with no compiler, beside ONNX Runtime's, and weigh its memory.

The time runs from importing the runtime to the result, with the file in the page cache. Importing torch is not counted
for either, though only restride needs it. Memory is what those steps add to the process's peak, over the file's size.
An image model also runs as a library, from examples/shipping/classify.c. That whole process is timed against one that
runs ONNX Runtime from Python, without torch. The models are downloaded.
"""

import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

RUNTIMES, ROUNDS = ("onnxruntime", "restride"), 5
C_PROGRAM = Path(__file__).parents[1] / "examples" / "shipping" / "classify.c"
ONNX_PROGRAM = """if True:
    import sys, numpy, onnxruntime
    x = numpy.frombuffer(sys.stdin.buffer.read(), numpy.float32).reshape(1, 3, *map(int, sys.argv[2:]))
    print(onnxruntime.InferenceSession(sys.argv[1]).run(None, {"x": x})[0].argmax())
"""


def add_arguments(parser):
    """The common ones are all."""


def run(options):
    import torch_backend
    from benchmarks import architectures, common, runtimes
    from torch_backend._runtime.ninja import unbound

    def measure(build):
        model, x = runtimes.built(build)
        with tempfile.TemporaryDirectory() as folder:
            torch.save((x, model(x)), f"{folder}/call")
            runtimes.export_onnx(model, x, f"{folder}/onnxruntime")
            torch_backend.save(model, x, f"{folder}/restride")
            variables = os.environ | common.caches_in(folder) | {"OMP_PROC_BIND": "false", "ORT_DISABLE_TELEMETRY": "1"}
            with unbound():
                seconds, memory = {}, {}
                turns = [[in_new_process(name, folder, variables) for name in RUNTIMES] for _ in range(ROUNDS)]
                for name, samples in zip(RUNTIMES, zip(*turns)):
                    seconds[name], memory[name] = map(statistics.median, zip(*samples))
                return {
                    "seconds": seconds | (whole_processes(x, folder, variables) if x.dim() == 4 else {}),
                    "memory": memory,
                }

    labels = (*RUNTIMES, "Python process", "C process")
    columns = {f"{name} s": common.cell("seconds", name, 1, 2) for name in labels}
    table = common.Table(options, columns | {f"{name} memory": common.cell("memory", name, 1, 2) for name in RUNTIMES})
    table.fill({build.__name__: build for build in architectures.DEPLOYED}, measure)
    return table.finish({})


def in_new_process(runtime, folder, variables):
    printed = subprocess.check_output([sys.executable, "-m", __name__, runtime, folder], env=variables | {"PATH": ""})
    return [*map(float, printed.split()[-2:])]


def whole_processes(image, folder, variables):
    library = [sys.executable, "-m", "torch_backend", "library", f"{folder}/restride", folder, "--name", "classifier"]
    subprocess.run(library, check=True, stdout=subprocess.DEVNULL)
    linking = f"-I{folder}", f"-L{folder}", "-lclassifier", f"-Wl,-rpath,{folder}"
    subprocess.run(["cc", C_PROGRAM, *linking, "-o", f"{folder}/classify"], check=True)
    commands = {
        "Python process": [sys.executable, "-c", ONNX_PROGRAM, f"{folder}/onnxruntime"],
        "C process": [f"{folder}/classify", f"{folder}/classifier.weights"],
    }

    def timed(command):
        pixels, start = image.numpy().tobytes(), time.perf_counter()
        subprocess.check_output([*command, *map(str, image.shape[2:])], input=pixels, env=variables)
        return time.perf_counter() - start

    turns = [[*map(timed, commands.values())] for _ in range(ROUNDS)]
    return dict(zip(commands, map(statistics.median, zip(*turns))))


def resident_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def first_result(runtime, folder):
    x, expected = torch.load(os.path.join(folder, "call"))
    path, before, start = os.path.join(folder, runtime), resident_bytes("VmRSS"), time.perf_counter()
    if runtime == "restride":
        import torch_backend

        got = torch_backend.load(path)(x)
    else:
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        got = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, {"x": x.numpy()})[0]
    seconds, memory = time.perf_counter() - start, resident_bytes("VmHWM") - before
    assert (torch.as_tensor(got) - expected).norm() < 1e-4 * expected.norm()
    return seconds, memory / os.path.getsize(path)


if __name__ == "__main__":
    print(*first_result(*sys.argv[1:]))
