"""Torch's recurrent and transformer layers, which it exports otherwise than it runs them."""

import io
import logging

import pytest
import torch
from c_library import Library
from shipping import MARKS, kernels_of, module, shipped, without_kernels
from support import assert_values
from torch import nn, randn
from torch.export import Dim

import torch_backend

pytestmark = [*MARKS, pytest.mark.usefixtures("inference", "only_on_the_cpu")]


def test_an_lstm_takes_any_length_in_python_and_in_c(tmp_path, monkeypatch):
    def forward(self, x):
        output, (_, memory) = self.lstm(x)
        return output, memory

    model = module(forward, lstm=nn.LSTM(8, 16, batch_first=True, bidirectional=True))
    loaded = shipped(tmp_path, model, randn(2, 5, 8), ({1: Dim("steps", min=1)},))
    native = Library(tmp_path, 2).load()
    for x in (randn(2, steps, 8) for steps in (1, 2, 40)):
        assert_values([loaded(x), native(x)], [model(x)] * 2)
    without_kernels(monkeypatch, tmp_path)
    assert_values(torch_backend.load(tmp_path / "model")(x), model(x))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_an_encoder_pads_its_result_as_eager_does(tmp_path):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 1, nn.LayerNorm(16))
    model = module(lambda self, x, padding: self.encoder(x, src_key_padding_mask=padding), encoder=encoder)
    x, at_the_ends = randn(3, 20, 16), torch.arange(20) >= torch.tensor([[20], [7], [0]])
    loaded = shipped(tmp_path, model, (x, at_the_ends))
    for padding in (at_the_ends, at_the_ends.flip(1)):  # Eager nests the first, and has rows of NaN for the second.
        assert_values(loaded(x, padding), model(x, padding))
    assert kernels_of(lambda: loaded(x, padding))


def test_a_size_at_which_an_op_raises_is_left_out_quietly(tmp_path, monkeypatch):
    printed = io.StringIO()
    monkeypatch.setattr(
        logging.getLogger("torch._subclasses.fake_tensor"), "handlers", [logging.StreamHandler(printed)]
    )
    model, x = torch.nn.ReplicationPad2d(1), torch.randn(1, 2, 5, 6)
    torch_backend.save(model, (x,), tmp_path / "model", ({3: torch.export.Dim.AUTO},))
    assert torch.equal(torch_backend.load(tmp_path / "model")(x), model(x))
    assert not printed.getvalue()
