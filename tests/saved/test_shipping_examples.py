"""The examples that save a model, on small ones with random weights."""

import os
import runpy
import subprocess
import sys
import wave
from pathlib import Path

import pytest
import torch
from shipping import MARKS

pytestmark = [*MARKS, pytest.mark.usefixtures("inference", "only_on_the_cpu")]
hf = pytest.importorskip("transformers")
EXAMPLES = Path(__file__).parents[2] / "examples" / "shipping"


def tokenizer_of(kind, special):
    """Its tokens are bytes."""
    alphabet = sorted(pytest.importorskip("tokenizers.pre_tokenizers").ByteLevel.alphabet())
    vocabulary = {token: n for n, token in enumerate([*alphabet, "<|endoftext|>", *special])}
    return kind(vocab=vocabulary, merges=[], extra_special_tokens=special)


def test_a_chat_answers_in_a_new_process(tmp_path, monkeypatch, capsys):
    tokenizer = tokenizer_of(hf.GPT2Tokenizer, [])
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant: "
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=len(tokenizer), **sizes)).eval()
    # It says "hi" and stops, since each token's embedding points at the next one's row of the output layer.
    said = [*tokenizer(" hi").input_ids, tokenizer.eos_token_id]
    model.lm_head.weight[said[1:]] = 50 * model.model.embed_tokens.weight[said[:-1]]
    for part in (tokenizer, model):
        part.save_pretrained(tmp_path / "source")
    runpy.run_path(str(EXAMPLES / "chat.py"))["save"](tmp_path / "chat", str(tmp_path / "source"))
    environment = os.environ | {"CXX": "no-such-compiler", "PYTHONWARNINGS": "error:restride"}
    command = [sys.executable, EXAMPLES / "chat.py", "talk", tmp_path / "chat"]
    assert subprocess.check_output(command, input="Hello\nAgain\n", text=True, env=environment).split() == ["hi", "hi"]


def test_both_halves_of_whisper_give_eagers_tokens(tmp_path, capsys):
    example = runpy.run_path(str(EXAMPLES / "transcribe.py"))
    tokenizer = tokenizer_of(hf.WhisperTokenizer, example["START"])
    processor = hf.WhisperProcessor(hf.WhisperFeatureExtractor(chunk_length=1), tokenizer)
    sizes = {
        f"{half}_{name}": n
        for half in ("encoder", "decoder")
        for name, n in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 32))
    }
    config = hf.WhisperConfig(
        vocab_size=len(tokenizer), d_model=32, max_source_positions=50, pad_token_id=0, init_std=0.5, **sizes
    )
    model = hf.WhisperForConditionalGeneration(config).eval()
    for part in (processor, model):
        part.save_pretrained(tmp_path / "source")
    samples = (torch.randn(16000) * 3000).to(torch.int16)
    with wave.open(str(tmp_path / "sound.wav"), "wb") as sound:
        sound.setparams((1, 2, 16000, 0, "NONE", ""))
        sound.writeframes(samples.numpy().tobytes())
    example["save"](tmp_path / "whisper", str(tmp_path / "source"))
    example["hear"](tmp_path / "whisper", str(tmp_path / "sound.wav"))

    features = processor((samples / 2**15).numpy(), sampling_rate=16000, return_tensors="pt").input_features
    tokens = tokenizer.convert_tokens_to_ids(example["START"])
    while len(tokens) < 12 and tokens[-1] != tokenizer.eos_token_id:
        tokens.append(int(model(features, decoder_input_ids=torch.tensor([tokens])).logits[0, -1].argmax()))
    expected = tokenizer.decode(tokens, skip_special_tokens=True).strip()
    assert len(expected) > 3 and capsys.readouterr().out.startswith(
        expected[:-2]
    )  # The last bytes may be half a letter.
