"""`nn.TransformerEncoderLayer` and `nn.MultiheadAttention`, which torch runs as one op each in evaluation."""

import pytest
import torch
from support import assert_values, compile_recorded
from torch import nn, randn

pytestmark = [pytest.mark.usefixtures("inference", "only_on_the_cpu"), pytest.mark.filterwarnings("error:restride")]
STEPS = 20
PADDING = torch.arange(STEPS) >= torch.tensor([[STEPS], [7], [0]])  # The last row's queries see no key, and get NaN.
CAUSAL = torch.ones(STEPS, STEPS, dtype=torch.bool).triu(1)
MASKS = {"none": (None, None), "padding": (None, PADDING), "both": (CAUSAL, PADDING)}


@pytest.mark.parametrize("masks", MASKS)
def test_an_encoder_layer_is_generated(masks):
    layer, x = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval(), randn(3, STEPS, 16)
    compiled, record = compile_recorded(layer)
    assert_values(compiled(x, *MASKS[masks]), layer(x, *MASKS[masks]))
    assert "attention" in record.tactics and not record.fallbacks and not record.library_calls


@pytest.mark.parametrize("need_weights", [False, True])
def test_attention_is_generated(need_weights):
    layer, x = nn.MultiheadAttention(16, 2, batch_first=True).eval(), randn(3, STEPS, 16)
    compiled, record = compile_recorded(layer)
    assert_values(compiled(x, x, x, None, need_weights, CAUSAL), layer(x, x, x, None, need_weights, CAUSAL))
    assert record.kernels and not record.fallbacks and not record.library_calls
