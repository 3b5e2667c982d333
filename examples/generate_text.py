"""Generate text with a compiled language model, which may have an encoder.

python examples/generate_text.py                                           a small GPT-2 with random weights
python examples/generate_text.py distilbert/distilgpt2 "Once upon a time"  a model from the Hugging Face hub
python examples/generate_text.py google-t5/t5-small "translate English to German: Good morning."
"""

import sys

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer, GPT2Config


def main(name: str | None = None, prompt: str = "Once upon a time") -> None:
    torch.manual_seed(0)
    if name:
        kind = AutoModelForSeq2SeqLM if AutoConfig.from_pretrained(name).is_encoder_decoder else AutoModelForCausalLM
        model, tokenizer = kind.from_pretrained(name), AutoTokenizer.from_pretrained(name)
        tokens = tokenizer(prompt, return_tensors="pt").input_ids
    else:  # Its tokens are bytes.
        config = GPT2Config(vocab_size=256, n_embd=64, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
        config.initializer_range = 0.2
        model, tokens = AutoModelForCausalLM.from_config(config), torch.tensor([list(prompt.encode())])
    model.eval()

    def generate() -> list[int]:
        mask = torch.ones_like(tokens)
        return model.generate(tokens, attention_mask=mask, max_new_tokens=20, do_sample=False)[0].tolist()

    expected = generate()
    # Compile in place, and leave the loop to Python. With dynamic sizes, the growing cache compiles nothing new.
    model.compile(backend="restride", dynamic=True)
    if model.config.is_encoder_decoder:  # `generate` calls the encoder by itself, outside the model's `forward`.
        model.get_encoder().compile(backend="restride", dynamic=True)
    generated = generate()
    assert generated == expected, "the tokens differ from eager's"
    print(tokenizer.decode(generated) if name else bytes(generated))
    print("The tokens are the same as eager's.")


if __name__ == "__main__":
    main(*sys.argv[1:])
