"""Save a chat model in int8, and talk to it from that file and the tokenizer alone.

python examples/shipping/chat.py save FOLDER [MODEL]      MODEL is a name on the Hugging Face hub, or a folder
python examples/shipping/chat.py talk FOLDER              answers each line of standard input
"""

import sys
from pathlib import Path

import torch
from transformers import AutoTokenizer

import torch_backend

CONTEXT = 2048  # Tokens of a whole conversation.
LONGEST_ANSWER = 256


class NextToken(torch.nn.Module):
    """Takes the tokens that are new, and scores the next. The cache of keys and values is its state."""

    def __init__(self, model: torch.nn.Module) -> None:
        from transformers import StaticCache

        super().__init__()
        self.model, self.cache = model, StaticCache(config=model.config, max_cache_len=CONTEXT)
        self(torch.zeros(1, 1, dtype=torch.int64))  # The cache gets its tensors in the first call.
        self.cache.reset()

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.model(tokens, cache=self.cache, logits_to_keep=1).logits[0, 0]


@torch.no_grad()
def save(folder: Path, name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    from transformers import AutoModelForCausalLM

    AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    model = NextToken(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval())
    example, length = torch.zeros(1, 64, dtype=torch.int64), torch.export.Dim("length", min=1, max=CONTEXT - 1)
    torch_backend.save(model, example, folder / "chat.restride", ({1: length},), options={"precision": "int8"})


def talk(folder: Path) -> None:
    tokenizer, saved = AutoTokenizer.from_pretrained(folder), torch_backend.load(folder / "chat.restride")
    model, seen, messages = saved.fresh(), [], []  # A server would give each conversation its own `fresh()`.
    for line in sys.stdin:
        messages.append({"role": "user", "content": line.strip()})
        tokens = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        if len(tokens) + LONGEST_ANSWER > CONTEXT:
            sys.exit("The conversation is too long.")
        if tokens[: len(seen)] != seen:  # The last answer's text may divide into other tokens than it came in.
            model, seen = saved.fresh(), []
        answer, new = [], tokens[len(seen) :]
        while len(answer) < LONGEST_ANSWER:
            seen += new
            new = [int(model(torch.tensor([new])).argmax())]
            if new == [tokenizer.eos_token_id]:
                break
            answer += new
        messages.append({"role": "assistant", "content": tokenizer.decode(answer)})
        print(messages[-1]["content"], flush=True)


if __name__ == "__main__":
    command, folder, *rest = sys.argv[1:]
    {"save": save, "talk": talk}[command](Path(folder), *rest)
