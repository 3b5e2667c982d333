"""Tiny models with random weights, under the names that the recipes load.

`from_pretrained` prefers a folder of the given name to the hub, so a recipe runs as written and downloads nothing.
"""

import string
from pathlib import Path

import torch
import transformers as hf
from tokenizers import Regex, Tokenizer, models, pre_tokenizers

TOKENS = ["<pad>", "<eos>", *string.printable]
SPECIAL = {"vocab_size": len(TOKENS), "pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 1}
LAYER = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}


def bert():
    return hf.BertModel(hf.BertConfig(**SPECIAL, **LAYER))


def llama():
    """Larger weights than usual, or it would repeat one token whatever it attended to."""
    return hf.LlamaForCausalLM(hf.LlamaConfig(**SPECIAL, **LAYER, num_key_value_heads=1, initializer_range=0.2))


def t5():
    sizes = {"d_model": 64, "d_kv": 32, "d_ff": 128, "num_layers": 1, "num_heads": 2}
    return hf.T5ForConditionalGeneration(
        hf.T5Config(**SPECIAL, **sizes, decoder_start_token_id=0, initializer_factor=3.0)
    )


MODELS = {
    "sentence-transformers/all-MiniLM-L6-v2": bert,
    "HuggingFaceTB/SmolLM2-135M-Instruct": llama,
    "google-t5/t5-small": t5,
}


def characters():
    tokenizer = Tokenizer(models.WordLevel({token: n for n, token in enumerate(TOKENS)}, unk_token="<pad>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex("."), "isolated")
    return hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>", eos_token="<eos>")


def save_all(folder: Path):
    for name, make in MODELS.items():
        torch.manual_seed(0)
        make().save_pretrained(folder / name)
        characters().save_pretrained(folder / name)
