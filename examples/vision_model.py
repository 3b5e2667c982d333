"""Classify images with a compiled model.

python examples/vision_model.py                      a small ResNet with random weights
python examples/vision_model.py microsoft/resnet-50  a model from the Hugging Face hub, or a folder
"""

import sys

import torch
from transformers import AutoModelForImageClassification, ResNetConfig

import torch_backend


def main(name: str | None = None) -> None:
    torch.manual_seed(0)
    if name:
        model = AutoModelForImageClassification.from_pretrained(name)
    else:
        config = ResNetConfig(embedding_size=16, hidden_sizes=[32], depths=[1], layer_type="basic", num_labels=10)
        model = AutoModelForImageClassification.from_config(config)
    model.eval()

    def classify(photos: torch.Tensor) -> torch.Tensor:
        """The preprocessing is compiled with the model, and becomes one kernel."""
        pixels = (photos[:, 16:-16, 16:-16].permute(0, 3, 1, 2) / 255 - 0.45) / 0.225
        return model(pixels).logits.softmax(-1)

    photos = torch.randint(0, 256, (2, 256, 256, 3), dtype=torch.uint8)
    compiled = torch.compile(classify, backend="restride")
    with torch.no_grad():
        probabilities = compiled(photos)
        torch.testing.assert_close(probabilities, classify(photos), rtol=1e-3, atol=1e-5)
        print(torch_backend.explain(compiled, photos))
    print("\nAs in eager, the classes are", [model.config.id2label[n] for n in probabilities.argmax(-1).tolist()])


if __name__ == "__main__":
    main(*sys.argv[1:])
