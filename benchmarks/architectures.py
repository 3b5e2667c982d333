"""The model suite. Each function returns a model and its input. Only PRETRAINED downloads anything."""

import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn


def llama_prefill():
    config = hf.LlamaConfig(
        vocab_size=4096, hidden_size=576, intermediate_size=1536, num_hidden_layers=4,
        num_attention_heads=9, num_key_value_heads=3, use_cache=False,
    )  # fmt: skip
    return hf.LlamaModel(config), torch.randint(0, 4096, (1, 128))


def llama_one_token():
    model, tokens = llama_prefill()
    return model, tokens[:, :1].clone()


def bert():
    config = hf.BertConfig(vocab_size=4096, num_hidden_layers=2)
    return hf.BertModel(config, add_pooling_layer=False), torch.randint(0, 4096, (2, 128))


def swin():
    return hf.SwinModel(hf.SwinConfig(depths=[2, 2, 2, 2])), torch.randn(1, 3, 224, 224)


def convnext():
    return hf.ConvNextModel(hf.ConvNextConfig(depths=[2, 2, 2, 2])), torch.randn(1, 3, 224, 224)


def resnet18():
    config = hf.ResNetConfig(layer_type="basic", depths=[2, 2, 2, 2], hidden_sizes=[64, 128, 256, 512])
    return hf.ResNetModel(config), torch.randn(2, 3, 224, 224)


def unet():
    def block(inputs, outputs):
        conv = nn.Conv2d(inputs, outputs, 3, bias=False)
        return nn.Sequential(nn.ReflectionPad2d(1), conv, nn.BatchNorm2d(outputs), nn.ReLU())

    class UNet(nn.Module):
        def __init__(self):
            super().__init__()
            self.down = nn.ModuleList(block(i, o) for i, o in [(3, 16), (16, 32), (32, 64), (64, 128)])
            self.up = nn.ModuleList(block(i, o) for i, o in [(192, 64), (96, 32), (48, 16)])

        def forward(self, x):
            skips = [self.down[0](x)]
            for down in self.down[1:]:
                skips.append(down(F.max_pool2d(skips[-1], 2)))
            x = skips.pop()
            for up in self.up:
                x = up(torch.cat((skips.pop(), F.interpolate(x, scale_factor=2.0, mode="bilinear")), dim=1))
            return (x,)

    return UNet(), torch.randn(1, 3, 256, 256)


def gpt2():
    config = hf.GPT2Config(vocab_size=4096, n_layer=2, use_cache=False, bos_token_id=0, eos_token_id=0)
    return hf.GPT2Model(config), torch.randint(0, 4096, (2, 100))


def t5_encoder():
    return hf.T5EncoderModel(hf.T5Config(vocab_size=4096, num_layers=3)), torch.randint(0, 4096, (2, 150))


def vit():
    config = hf.ViTConfig(hidden_size=384, intermediate_size=1536, num_attention_heads=6, num_hidden_layers=4)
    return hf.ViTModel(config, add_pooling_layer=False), torch.randn(2, 3, 224, 224)


def mobilenet_v2():
    return hf.MobileNetV2Model(hf.MobileNetV2Config(initializer_range=0.1)), torch.randn(2, 3, 224, 224)


def segformer():
    return hf.SegformerForSemanticSegmentation(hf.SegformerConfig(num_labels=19)), torch.randn(1, 3, 256, 256)


def whisper_encoder():
    config = hf.WhisperConfig(encoder_layers=2, decoder_layers=1, max_source_positions=500)
    return hf.WhisperModel(config).encoder, torch.randn(1, 80, 1000)


def distilgpt2():
    model = hf.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", use_cache=False)
    return model, torch.randint(0, model.config.vocab_size, (1, 64))


def resnet50():
    return hf.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50"), torch.randn(1, 3, 224, 224)


def minilm_query():
    return hf.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2"), torch.randint(999, 9999, (1, 19))


def minilm_batch():
    return minilm_query()[0], torch.randint(999, 9999, (16, 50))


def distilbert():
    return hf.AutoModel.from_pretrained("distilbert/distilbert-base-uncased"), torch.randint(999, 9999, (1, 128))


def dinov2_small():
    return hf.AutoModel.from_pretrained("facebook/dinov2-small"), torch.randn(1, 3, 224, 224)


def whisper_tiny_encoder():
    return hf.AutoModel.from_pretrained("openai/whisper-tiny").encoder, torch.randn(1, 80, 3000)


def resnet50_backbone():
    return hf.AutoModel.from_pretrained("microsoft/resnet-50"), torch.randn(1, 3, 224, 224)


MAIN = [llama_prefill, llama_one_token, bert, swin, convnext, resnet18, unet]
OTHERS = [gpt2, t5_encoder, vit, mobilenet_v2, segformer, whisper_encoder]
PRETRAINED = [distilgpt2, resnet50]
DEPLOYED = [minilm_query, minilm_batch, distilbert, dinov2_small, whisper_tiny_encoder, resnet50_backbone, unet]
