"""Mobile, detection, audio, video, generative and recurrent models. Each function returns a model and its input.

Their weights are random, and some are cut to fewer layers.
"""

import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn


def _lively(model):
    """Stock random weights shrink the output until it underflows, and leave biases at zero."""
    for layer in model.modules():
        if isinstance(layer, nn.modules.conv._ConvNd):
            nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
        if isinstance(layer, nn.BatchNorm2d):
            nn.init.uniform_(layer.weight, 0.8, 1.2)
            nn.init.normal_(layer.bias, std=0.1)
    return model


class _Tupled(nn.Sequential):
    """Returns a tuple, as the models of transformers do."""

    def forward(self, x):
        return (super().forward(x),)


def efficientnet_b0():
    config = hf.EfficientNetConfig(width_coefficient=1.0, depth_coefficient=1.0, image_size=224, hidden_dim=1280)
    return _lively(hf.EfficientNetModel(config)), torch.randn(1, 3, 224, 224)


def mobilevit():
    return _lively(hf.MobileViTModel(hf.MobileViTConfig())), torch.randn(1, 3, 256, 256)


def convnext_short():
    return hf.ConvNextModel(hf.ConvNextConfig(depths=[2, 2, 3, 2], layer_scale_init_value=0.1)), torch.randn(
        1, 3, 224, 224
    )


def detector():
    """In the manner of YOLO: split and joined stages, stacked pools, and an upsampling neck."""

    def conv(inputs, outputs, size=1, stride=1):
        return nn.Sequential(
            nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs), nn.SiLU()
        )

    class Stage(nn.Module):
        def __init__(self, inputs, width, depth):
            super().__init__()
            self.enter, self.leave = conv(inputs, width), conv(width // 2 * (2 + depth), width)
            self.blocks = nn.ModuleList(
                nn.Sequential(*(conv(width // 2, width // 2, 3) for _ in "ab")) for _ in range(depth)
            )

        def forward(self, x):
            parts = list(self.enter(x).chunk(2, 1))
            for block in self.blocks:
                parts.append(parts[-1] + block(parts[-1]))
            return self.leave(torch.cat(parts, 1))

    class Detector(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.pooled = conv(3, 16, 3, 2), conv(1024, 256)
            self.down = nn.ModuleList(
                nn.Sequential(conv(w // 2, w, 3, 2), Stage(w, w, d)) for w, d in [(32, 1), (64, 2), (128, 2), (256, 1)]
            )
            self.up = nn.ModuleList([Stage(384, 128, 1), Stage(192, 64, 1)])
            self.heads = nn.ModuleList(nn.Sequential(conv(w, 64, 3), nn.Conv2d(64, 84, 1)) for w in (256, 128, 64))

        def forward(self, x):
            maps = [self.stem(x)]
            for down in self.down:
                maps.append(down(maps[-1]))
            pools = [maps.pop()]
            for _ in range(3):
                pools.append(F.max_pool2d(pools[-1], 5, 1, 2))
            levels = [self.pooled(torch.cat(pools, 1))]
            for up in self.up:
                levels.append(up(torch.cat((F.interpolate(levels[-1], scale_factor=2.0), maps.pop()), 1)))
            return (torch.cat([head(level).flatten(2) for head, level in zip(self.heads, levels)], 2),)

    return _lively(Detector()), torch.rand(1, 3, 640, 640)


def wav2vec2():
    return hf.Wav2Vec2Model(hf.Wav2Vec2Config(num_hidden_layers=2)), torch.randn(1, 48000)


def vocoder():
    return _Tupled(_lively(hf.SpeechT5HifiGan(hf.SpeechT5HifiGanConfig(upsample_initial_channel=256)))), torch.randn(
        1, 60, 80
    ) * 0.1


def deberta():
    config = hf.DebertaV2Config(
        vocab_size=4096, hidden_size=384, num_hidden_layers=3, num_attention_heads=6, intermediate_size=1536,
        relative_attention=True, position_buckets=256, pos_att_type=["p2c", "c2p"], share_att_key=True,
        norm_rel_ebd="layer_norm",
    )  # fmt: skip
    return hf.DebertaV2Model(config), torch.randint(1, 4096, (2, 200))


def image_decoder():
    """In the manner of a diffusion model's autoencoder."""

    class Residual(nn.Sequential):
        def __init__(self, width):
            super().__init__(
                *(x for _ in "ab" for x in (nn.GroupNorm(32, width), nn.SiLU(), nn.Conv2d(width, width, 3, padding=1)))
            )

        def forward(self, x):
            return x + super().forward(x)

    steps = (
        x for w in (256, 128) for x in (Residual(w), nn.Upsample(scale_factor=2.0), nn.Conv2d(w, w // 2, 3, padding=1))
    )
    return _Tupled(nn.Conv2d(4, 256, 3, padding=1), *steps, Residual(64), nn.Conv2d(64, 3, 3, padding=1)), torch.randn(
        1, 4, 32, 32
    )


def lstm_tagger():
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.tags = nn.Embedding(4096, 128), nn.Linear(512, 40)
            self.lstm = nn.LSTM(128, 256, 2, batch_first=True, bidirectional=True)

        def forward(self, x):
            return (self.tags(self.lstm(self.words(x))[0]),)

    return Tagger(), torch.randint(0, 4096, (1, 64))


def small_mlp():
    """A ranking or control model on one row, where the cost of a call is nearly all."""
    layers = (x for _ in range(3) for x in (nn.Linear(128, 128), nn.LayerNorm(128), nn.ReLU()))
    return _Tupled(*layers, nn.Linear(128, 8)), torch.randn(1, 128)


def regnet():
    config = hf.RegNetConfig(depths=[1, 2, 3, 2], hidden_sizes=[48, 104, 208, 440], groups_width=8)
    return _lively(hf.RegNetModel(config)), torch.randn(1, 3, 224, 224)


def resnext():
    """Bottlenecks around 32 narrow groups."""

    def stage(inputs, width, size, stride):
        half = width // 2
        grouped = nn.Conv2d(half, half, 3, padding=1, groups=32)
        bottleneck = nn.Conv2d(width, half, 1), nn.ReLU(), grouped, nn.ReLU(), nn.Conv2d(half, width, 1)
        return nn.Sequential(nn.Conv2d(inputs, width, size, stride), *bottleneck)

    model = _Tupled(stage(3, 256, 4, 4), stage(256, 512, 1, 2), stage(512, 1024, 1, 2))
    return _lively(model), torch.randn(1, 3, 224, 224)


def video():
    def conv(inputs, outputs, stride=1):
        return nn.Sequential(nn.Conv3d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm3d(outputs), nn.ReLU())

    layers = conv(3, 32, (1, 2, 2)), conv(32, 32), conv(32, 64, 2), conv(64, 64), conv(64, 128, 2), conv(128, 128)
    return _lively(_Tupled(*layers)), torch.randn(1, 3, 8, 64, 64)


def wavenet():
    """A stack of dilated convolutions."""
    layers = (x for gap in (1, 2, 4, 8, 16, 32) for x in (nn.Conv1d(64, 64, 3, padding=gap, dilation=gap), nn.ReLU()))
    return _lively(_Tupled(nn.Conv1d(1, 64, 1), *layers)), torch.randn(1, 1, 8000)


MODELS = [
    efficientnet_b0, mobilevit, convnext_short, regnet, resnext, detector, video, image_decoder,
    wav2vec2, vocoder, wavenet, deberta, lstm_tagger, small_mlp,
]  # fmt: skip
