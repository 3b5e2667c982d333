"""Time pretrained models beside OpenVINO, ONNX Runtime and frozen Inductor, in float32 on the CPU.

Each runtime has a process of its own, since their thread pools spin, and they are timed in turns. The models are
downloaded, except for a UNet with random weights. The set "zoo" has other kinds of model, all with random weights.
"""

import functools
import tempfile
from pathlib import Path

import torch

import torch_backend
from benchmarks import common, turns
from benchmarks.models import FirstOutput


def add_arguments(parser):
    parser.add_argument("--set", choices=("deployed", "zoo"), default="deployed", help="(default: deployed)")
    parser.add_argument("--live", action="store_true", help="also run the backend without freezing, unlike its peers")
    parser.add_argument("--saved", action="store_true", help="also run restride from a saved file, without Dynamo")
    common.add_tuning_argument(parser)


def run(options):
    from benchmarks import architectures, zoo

    suite = zoo.MODELS if options.set == "zoo" else architectures.DEPLOYED
    ways = [way for way in ("live", "saved") if getattr(options, way)]
    runtimes = ["eager", "openvino", "onnxruntime", *common.backends(options), *ways, *common.tuned(options)]
    columns = {f"{name} ms": common.cell("seconds", name, 1e3, 1) for name in runtimes}
    table = common.Table(options, columns | {"vs best peer": common.versus_best_peer(options.backend)})
    table.fill({build.__name__: build for build in suite}, lambda b: measure(b, runtimes, options))
    others = {f"{way}_{key}": x for way in ways for key, x in common.speedups(table.rows, way).items() if "best" in key}
    return table.finish(common.speedups(table.rows, options.backend) | others, "speed_over_eager")


def measure(build, runtimes, options):
    with tempfile.TemporaryDirectory() as folder:
        export_onnx(*built(build), onnx_file := f"{folder}/model.onnx")
        contestants = {name: functools.partial(contestant, name, build, onnx_file, options) for name in runtimes}
        differences, seconds = turns.take_turns(contestants, options)
    for runtime, difference in differences.items():
        assert difference < 1e-4, f"{runtime} differs from eager by {difference:.0e}"
    return {"seconds": seconds}


def built(build):
    turns.quiet_inference()
    model, x = build()
    return FirstOutput(model).eval(), x


def export_onnx(model, x, path):
    torch.onnx.export(model, (x,), path, input_names=["x"], dynamo=False, opset_version=17)


def contestant(runtime, build, onnx_file, options):
    model, x = built(build)
    expected, call = model(x), functools.partial(prepare(runtime, model, x, onnx_file, options), x)
    return float((torch.as_tensor(call()) - expected).norm() / expected.norm()), turns.repeating(runtime, call)


def in_openvino(model, settings):
    import openvino

    compiled = openvino.Core().compile_model(model, "CPU", {"PERFORMANCE_HINT": "LATENCY"} | settings)
    request = compiled.create_infer_request()
    return lambda x: request.infer([x.numpy()], share_inputs=True, share_outputs=True)[0]


def in_onnxruntime(path):
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda x: session.run(None, {"x": x.numpy()})[0]


def prepare(runtime, model, x, onnx_file, options):
    """A function from an input like `x` to the model's result."""
    if runtime == "openvino":
        return in_openvino(onnx_file, {"INFERENCE_PRECISION_HINT": "f32"})
    if runtime == "onnxruntime":
        return in_onnxruntime(onnx_file)
    if runtime == "saved":
        path = Path(onnx_file).with_suffix(".restride")
        torch_backend.save(model, x, path)
        return torch_backend.load(path)
    torch._dynamo.config.allow_rnn = True  # Or Dynamo hands no backend a recurrent layer.
    if runtime == "inductor":
        import torch._inductor.config as config

        config.freezing = True  # Dynamo reads it too, before the options reach Inductor.
    if runtime == "eager":
        return model
    if runtime == "live":
        return torch.compile(model, backend=options.backend)
    if runtime == common.TUNED:
        return torch.compile(model, backend=options.backend, options={"freezing": True, "max_autotune": True})
    return torch.compile(model, backend=runtime, options={"freezing": True})
