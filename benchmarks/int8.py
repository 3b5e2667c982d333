"""Time pretrained models in 8-bit integers beside OpenVINO and ONNX Runtime, and give each one's error.

The peers are quantized as their manuals advise. OpenVINO's model is calibrated by NNCF. ONNX Runtime's is dynamic for a
transformer, and calibrated for a convolutional network. The backend runs three ways: in "float32" with freezing, with
the "option" precision="int8", and on a "graph" that torchao has quantized.

An error is the norm of the difference from float32 eager over the norm of its result, on text or photos that no
calibration saw. The best peer is the faster one on each row, and its error is the one to compare with.
"""

import functools
import os
import statistics
import tempfile

import torch
from torch import nn

from benchmarks import common, runtimes, samples, turns

PEERS, WAYS = ("openvino", "onnxruntime"), ("float32", "option", "graph")
CHECKED, CALIBRATED = 4, 24  # Batches.
MOST_ERROR = 0.5  # Beyond this, a result is wrong and not merely rough.


def add_arguments(parser):
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS, help="of running the backend (default: all)")


def run(options):
    from benchmarks import architectures as models

    os.environ["NNCF_CI"] = "1"  # Turns its telemetry off.
    names = [*PEERS, *options.ways]
    columns = {f"{name} ms": common.cell("seconds", name, 1e3, 1) for name in names}
    table = common.Table(options, columns | {f"{name} error %": common.cell("error", name, 100, 1) for name in names})
    builds = models.minilm_query, models.minilm_batch, models.distilbert, models.dinov2_small, models.resnet50
    table.fill({build.__name__: build for build in builds}, lambda build: measure(build, names, options))
    return table.finish(summary([*table.rows.values()], options.ways))


def summary(rows, ways):
    figures, best = {}, [min(PEERS, key=row["seconds"].get) for row in rows]
    for way in ways:
        speedups = [row["seconds"][peer] / row["seconds"][way] for row, peer in zip(rows, best)]
        figures[f"{way}_vs_best_peer"], figures[f"{way}_worst"] = statistics.geometric_mean(speedups), min(speedups)
        errors = [row["error"][way] / row["error"][peer] for row, peer in zip(rows, best)]
        figures[f"{way}_worst_error_over_peer"] = max(errors)
    return figures


def measure(build, names, options):
    with tempfile.TemporaryDirectory() as folder:
        runtimes.export_onnx(*runtimes.built(build), f"{folder}/float32.onnx")
        contestants = {name: functools.partial(contestant, name, build, folder, options.backend) for name in names}
        errors, seconds = turns.take_turns(contestants, options)
    assert all(errors[name] < MOST_ERROR for name in names if name in WAYS), f"the errors are {errors}"
    return {"seconds": seconds, "error": errors}


def contestant(name, build, folder, backend):
    model, example = runtimes.built(build)
    inputs = real_inputs(model, example)
    checked = inputs[:CHECKED]
    expected = torch.cat([model(x) for x in checked])
    call = prepare(name, model, inputs[CHECKED:], folder, backend)
    got = torch.cat([torch.as_tensor(call(x)).clone() for x in checked])
    return float((got - expected).norm() / expected.norm()), turns.repeating(name, lambda: call(checked[0]))


def real_inputs(model, example):
    """Batches of the example's shape."""
    count, side = len(example) * (CHECKED + CALIBRATED), example.shape[-1]
    if example.is_floating_point():
        inputs = samples.photos(count, side)
    else:
        inputs = samples.manual(model.model.name_or_path, count, side)
    return [x.clone() for x in inputs.split(len(example))]


def prepare(name, model, calibration, folder, backend):
    """A function from an input to the model's result."""
    source, is_convolutional = f"{folder}/float32.onnx", count_of(nn.Conv2d, model) > count_of(nn.Linear, model)
    if name == "openvino":
        return runtimes.in_openvino(with_nncf(source, calibration, is_convolutional), {})
    if name == "onnxruntime":
        with_onnxruntime(source, target := f"{folder}/int8.onnx", calibration, is_convolutional)
        return runtimes.in_onnxruntime(target)
    if name == "graph":
        model = with_torchao(model, calibration, is_convolutional)
    options = {"precision": "int8"} if name == "option" else {"freezing": True}
    return torch.compile(model, backend=backend, options=options)


def count_of(kind, model):
    return sum(isinstance(module, kind) for module in model.modules())


def with_nncf(source, calibration, is_convolutional):
    import nncf
    import openvino

    data, kind = (
        nncf.Dataset([x.numpy() for x in calibration]),
        None if is_convolutional else nncf.ModelType.TRANSFORMER,
    )
    return nncf.quantize(openvino.Core().read_model(source), data, model_type=kind, subset_size=len(calibration))


def with_onnxruntime(source, target, calibration, is_convolutional):
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        feeds = iter([{"x": x.numpy()} for x in calibration])

        def get_next(self):
            return next(self.feeds, None)

    if is_convolutional:
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(source, target, Reader(), per_channel=True, activation_type=unsigned)
    else:
        quantization.quantize_dynamic(source, target, op_types_to_quantize=["MatMul", "Gemm"], per_channel=True)


def with_torchao(model, calibration, is_convolutional):
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    if not is_convolutional:
        quantize_(model, Int8DynamicActivationInt8WeightConfig())
        return model
    quantizer = x86.X86InductorQuantizer().set_global(x86.get_default_x86_inductor_quantization_config())
    observed = prepare_pt2e(torch.export.export(model, (calibration[0],)).module(check_guards=False), quantizer)
    for x in calibration:
        observed(x)
    return convert_pt2e(observed)
