"""Time pretrained models beside OpenVINO, ONNX Runtime and frozen Inductor, in float32 on the CPU.

Each runtime has a process of its own, since their thread pools spin, and they are timed in turns. The models are
downloaded, except for a UNet with random weights.
"""

import functools
import multiprocessing
import os
import statistics
import tempfile
import time
import warnings

import torch

from benchmarks import common
from benchmarks.models import FirstOutput
from torch_backend._inspect.timing import seconds_per_call
from torch_backend._runtime import ninja

TURN_SECONDS, SPINNING_SECONDS = 0.15, 0.1


def add_arguments(parser):
    parser.add_argument("--live", action="store_true", help="run the backend without freezing, unlike its peers")
    common.add_tuning_argument(parser)


def run(options):
    from benchmarks import architectures

    os.environ |= {"OMP_PROC_BIND": "false", "ORT_DISABLE_TELEMETRY": "1"}
    runtimes = ["eager", "openvino", "onnxruntime", *common.backends(options), *common.tuned(options)]
    columns = {f"{name} ms": common.cell("seconds", name, 1e3, 1) for name in runtimes}
    table = common.Table(options, columns | {"vs best peer": common.versus_best_peer(options.backend)})
    table.fill({build.__name__: build for build in architectures.DEPLOYED}, lambda b: measure(b, runtimes, options))
    return table.finish(common.speedups(table.rows, options.backend), "speed_over_eager")


def measure(build, runtimes, options):
    context, pipes = multiprocessing.get_context("spawn"), {}
    with tempfile.TemporaryDirectory() as folder, ninja.unbound():
        onnx_file, (model, x) = f"{folder}/model.onnx", built(build)
        torch.onnx.export(model, (x,), onnx_file, input_names=["x"], dynamo=False, opset_version=17)
        for runtime in runtimes:
            pipes[runtime], theirs = context.Pipe()
            context.Process(target=serve, args=(theirs, runtime, build, onnx_file, options), daemon=True).start()
            theirs.close()
            difference = pipes[runtime].recv()
            assert difference < 1e-4, f"{runtime} differs from eager by {difference:.0e}"
    samples = {runtime: [] for runtime in runtimes}
    for _ in range(options.rounds):
        for runtime, pipe in pipes.items():
            time.sleep(SPINNING_SECONDS)
            pipe.send(True)
            samples[runtime].append(pipe.recv())
    for pipe in pipes.values():
        pipe.send(False)
    return {"seconds": {runtime: statistics.median(times) for runtime, times in samples.items()}}


def built(build):
    import transformers

    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    model, x = build()
    return FirstOutput(model).eval(), x


def serve(pipe, runtime, build, onnx_file, options):
    """Sends the difference from eager, and then a time whenever it is asked."""
    if not options.stock_malloc:
        common.keep_freed_memory()
    model, x = built(build)
    expected, call = model(x), prepare(runtime, model, x, onnx_file, options)
    difference = float((torch.as_tensor(call()) - expected).norm() / expected.norm())
    repeats = max(1, int(TURN_SECONDS / seconds_per_call(call, 2)))
    pipe.send(difference)
    while pipe.recv():
        pipe.send(seconds_per_call(call, repeats))


def prepare(runtime, model, x, onnx_file, options):
    if runtime == "openvino":
        import openvino

        settings = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
        request = openvino.Core().compile_model(onnx_file, "CPU", settings).create_infer_request()
        return lambda: request.infer([x.numpy()], share_inputs=True, share_outputs=True)[0]
    if runtime == "onnxruntime":
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        session = onnxruntime.InferenceSession(onnx_file, providers=["CPUExecutionProvider"])
        return lambda: session.run(None, {"x": x.numpy()})[0]
    if runtime == "inductor":
        import torch._inductor.config as config

        config.freezing = True  # Dynamo reads it too, before the options reach Inductor.
    if runtime == common.TUNED:
        model = torch.compile(
            model, backend=options.backend, options={"freezing": not options.live, "max_autotune": True}
        )
    elif runtime != "eager":
        model = torch.compile(model, backend=runtime, options={"freezing": runtime == "inductor" or not options.live})
    return functools.partial(model, x)
