"""Real inputs that come with Python and scikit-learn. Quantizing errs differently on these than on noise."""

from pydoc_data.topics import topics

import torch
import torch.nn.functional as F


def manual(tokenizer_name, count, length):
    """`count` passages of `length` tokens, spread evenly over Python's manual."""
    import transformers as hf

    words = " ".join(topics[key] for key in sorted(topics)).split()
    starts = [n * (len(words) - length) // count for n in range(count)]
    passages = [" ".join(words[start : start + length]) for start in starts]
    tokenizer = hf.AutoTokenizer.from_pretrained(tokenizer_name)
    return tokenizer(passages, truncation=True, max_length=length, return_tensors="pt").input_ids


def photos(count, side):
    """Crops of scikit-learn's two photos, normalized."""
    from sklearn.datasets import load_sample_images

    images = torch.stack([torch.tensor(x) for x in load_sample_images().images]).permute(0, 3, 1, 2) / 255
    crops = torch.stack([images[n % 2, :, n * 37 % 100 :, n * 53 % 300 :][:, :320, :320] for n in range(count)])
    return ((F.interpolate(crops, side, mode="area") - 0.45) / 0.225).contiguous()


def divergence(scores, expected):
    """The mean Kullback-Leibler divergence of a language model's predictions from the `expected` ones."""
    got, expected = scores.log_softmax(-1), expected.log_softmax(-1)
    return float((expected.exp() * (expected - got)).sum(-1).mean())
