"""Generate text with a compiled language model.

python examples/generate_text.py                                          a small GPT-2 with random weights
python examples/generate_text.py distilbert/distilgpt2 "Once upon a time"  a model from the Hugging Face hub
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config


def main(name: str | None = None, prompt: str = "Once upon a time") -> None:
    torch.manual_seed(0)
    if name:
        model, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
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
    # Compile `forward`, and leave the loop to Python. With dynamic sizes, the growing cache compiles nothing new.
    model.forward = torch.compile(model.forward, backend="restride", dynamic=True)
    generated = generate()
    assert generated == expected, "the tokens differ from eager's"
    print(tokenizer.decode(generated) if name else bytes(generated))
    print("The tokens are the same as eager's.")


if __name__ == "__main__":
    main(*sys.argv[1:])
