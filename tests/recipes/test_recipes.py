"""Each recipe runs as the page has it, gives what it gives in eager, and spends its time in kernels."""

import contextlib
import os
import runpy
import sys
import types
import uuid
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import pytest
import tiny_models
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from pages import RECIPES, ROOT, blocks_by_heading
from support import Record
from torch._dynamo.utils import counters
from torch.distributed.tensor import DTensor

from torch_backend import _compile, backend
from torch_backend._capture import fallback

BLOCKS = blocks_by_heading(RECIPES.read_text("utf-8"))
REQUESTS = 24

pytestmark = pytest.mark.filterwarnings("error:restride")


@dataclass
class Usage(Record):
    """`log` has a line for each graph that is built and each run of one. It is a file, so that forks can add to it."""

    log: Path = Path()
    inputs: set = field(default_factory=set)
    uncached: int = 0

    def note(self, event):
        with self.log.open("a") as file:
            print(event, file=file)

    def count(self, event):
        return self.log.read_text().split().count(event)

    @property
    def phases(self):
        return sorted(outcome.phase for outcome in self.outcomes)

    def has_read(self, module):
        return {id(weight) for weight in module.parameters()} <= self.inputs


@contextlib.contextmanager
def watching():
    usage, recall, link = Usage(log=Path(f"{uuid.uuid4()}.log").resolve()), backend.recall, _compile.link

    def observed(module, inputs, options, **settings):
        usage.inputs.update(map(id, inputs))
        function, stored = recall(module, inputs, options, **settings | {"observe": usage.outcomes.append})
        usage.uncached += stored is None
        return function, stored

    def counted(*args):
        usage.note("build")
        run = link(*args)
        return lambda inputs: usage.note("run") or run(inputs)

    with mock.patch.object(backend, "recall", observed), mock.patch.object(_compile, "link", counted):
        yield usage


def execute(heading):
    """In a module that can be imported, as a pool of processes needs."""
    recipe = types.ModuleType("recipe")
    torch.manual_seed(0)
    sys.modules["recipe"] = recipe
    try:
        for block in BLOCKS[heading]:
            exec(compile(block, str(RECIPES), "exec"), vars(recipe))
    finally:
        del sys.modules["recipe"]
    return recipe


def follow(heading):
    """The recipe's variables, those that it has in eager, and what the backend did."""
    with torch.compiler.set_stance("force_eager"):
        eager = execute(heading)
    counters.clear()
    with watching() as usage:
        ours = execute(heading)
    assert usage.outcomes and all(graph.kernels for graph in usage.graphs)
    assert usage.fallbacks == []
    assert not counters["graph_break"]
    assert not usage.uncached, "a second process would get no warm start"
    return ours, eager, usage


def assert_trained_alike(ours, eager):
    weights = [[x.to_local() if isinstance(x, DTensor) else x for x in each.parameters()] for each in (ours, eager)]
    torch.testing.assert_close(*weights, rtol=1e-4, atol=1e-5)


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub")
    tiny_models.save_all(folder)
    return folder


@pytest.fixture(autouse=True)
def beside_the_models(hub, monkeypatch):
    """It also undoes what the recipes and their libraries change in the process."""
    monkeypatch.chdir(hub)
    monkeypatch.setattr(fallback, "_warned", set())
    monkeypatch.setattr(torch, "compile", torch.compile)
    threads = torch.get_num_threads()
    # On torch 2.11, threads that call code compiled with `dynamic=True` can leave that on for the process.
    with mock.patch.dict(os.environ), torch._dynamo.config.patch(assume_static_by_default=True):
        yield
    torch.set_num_threads(threads)


def test_every_recipe_has_a_test():
    source = Path(__file__).read_text("utf-8")
    assert BLOCKS and [heading for heading in BLOCKS if f'"{heading}"' not in source] == []


def test_sentence_transformers():
    pytest.importorskip("sentence_transformers")
    ours, eager, usage = follow("sentence-transformers")
    torch.testing.assert_close(ours.embeddings, eager.embeddings)
    assert usage.count("run") == 1 and usage.has_read(ours.model[0].auto_model.encoder)


def test_a_decoder():
    ours, eager, usage = follow("`generate()` with a decoder")
    assert ours.tokens.tolist() == eager.tokens.tolist()
    assert (usage.count("build"), usage.count("run")) == (2, 20) and usage.has_read(ours.model)


def test_an_encoder_and_a_decoder():
    ours, eager, usage = follow("`generate()` with an encoder and a decoder")
    assert ours.tokens.tolist() == eager.tokens.tolist()
    assert (usage.count("build"), usage.count("run")) == (4, 1 + 20) and usage.has_read(ours.model)


def test_the_example_compiles_an_encoder():
    with watching() as usage:
        runpy.run_path(str(ROOT / "examples" / "generate_text.py"))["main"]("google-t5/t5-small")
    assert (usage.count("run"), usage.fallbacks) == (1 + 20, [])


def test_the_trainer_with_lora():
    pytest.importorskip("peft")
    ours, eager, usage = follow("`Trainer` with LoRA")
    assert_trained_alike(ours.model, eager.model)
    assert all(weight.any() for name, weight in ours.model.named_parameters() if "lora_B" in name)
    assert (usage.phases, usage.count("run")) == (["backward", "forward"], 2 * 4) and usage.has_read(ours.model)


def test_lightning():
    pytest.importorskip("lightning")
    ours, eager, usage = follow("Lightning")
    assert_trained_alike(ours.model, eager.model)
    assert (usage.phases, usage.count("run")) == (["backward", "forward"], 2 * 8) and usage.has_read(ours.model)


def test_timm(monkeypatch):
    timm = pytest.importorskip("timm", reason="`make test-torch-versions` installs it, with torchvision")
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained: create(name, zero_init_last=False))
    ours, eager, usage = follow("timm with torchvision's transforms")
    torch.testing.assert_close(ours.scores, eager.scores, rtol=1e-4, atol=1e-4)
    assert usage.count("run") == len(ours.photos) + 1 and usage.has_read(ours.model)


def test_torchao():
    pytest.importorskip("torchao.quantization")
    ours, eager, usage = follow("torchao")
    assert (ours.states - eager.states).norm() < 1e-3 * eager.states.norm()  # A tie may round to the other code.
    assert usage.count("run") == 1 and usage.has_read(ours.model) and not usage.library_calls


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("heading", ["A threaded server", "A pre-forking server"])
def test_a_server_compiles_once(heading):
    ours, eager, usage = follow(heading)
    torch.testing.assert_close(torch.tensor(ours.replies), torch.tensor(eager.replies))
    assert (usage.count("build"), usage.count("run")) == (1, 1 + REQUESTS) and usage.has_read(ours.model)


def train_as_a_rank(rank, rendezvous):
    warnings.filterwarnings("error", message="restride")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=2)
    # One group serves all four runs, and needs no port for its rendezvous.
    with mock.patch.multiple(dist, init_process_group=mock.DEFAULT, destroy_process_group=mock.DEFAULT):
        for heading in ("DDP", "FSDP2"):
            torch._dynamo.reset()
            ours, eager, usage = follow(heading)
            assert_trained_alike(ours.model, eager.model)
            assert (usage.phases, usage.count("run")) == (["backward", "forward"], 2 * 3), heading
    dist.destroy_process_group()


@pytest.mark.skipif(not dist.is_available() or not dist.is_gloo_available(), reason="needs gloo")
def test_ddp_and_fsdp2(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    mp.spawn(train_as_a_rank, args=(f"file://{tmp_path}/rendezvous",), nprocs=2)
