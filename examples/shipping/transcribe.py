"""Save both halves of Whisper, and turn speech into text with them.

python examples/shipping/transcribe.py save FOLDER [MODEL]      MODEL is a name on the Hugging Face hub, or a folder
python examples/shipping/transcribe.py hear FOLDER SOUND.wav    up to 30 s of English: mono, 16 bits, 16 kHz
"""

import sys
import wave
from pathlib import Path

import torch
from transformers import AutoProcessor

import torch_backend

START = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
LONGEST_TEXT = 224


class Encoder(torch.nn.Module):
    """Gives the keys and values that the decoder's layers attend to, so that no token computes them again."""

    def __init__(self, whisper: torch.nn.Module) -> None:
        super().__init__()
        self.encoder = whisper.model.encoder
        self.layers = torch.nn.ModuleList(layer.encoder_attn for layer in whisper.model.decoder.layers)

    def forward(self, features: torch.Tensor) -> list[list[torch.Tensor]]:
        states = self.encoder(features).last_hidden_state
        return [
            [part(states).unflatten(2, (layer.num_heads, -1)).transpose(1, 2) for part in (layer.k_proj, layer.v_proj)]
            for layer in self.layers
        ]


class Decoder(torch.nn.Module):
    """Takes one token, and scores the next. The cache of the text so far is its state."""

    def __init__(self, whisper: torch.nn.Module, heard: list[list[torch.Tensor]]) -> None:
        from transformers import StaticCache

        super().__init__()
        self.decoder, self.head = whisper.model.decoder, whisper.proj_out
        self.cache = StaticCache(config=whisper.config, max_cache_len=LONGEST_TEXT)
        self(torch.zeros(1, 1, dtype=torch.int64), heard)  # The cache gets its tensors in the first call.
        self.cache.reset()

    def forward(self, token: torch.Tensor, heard: list[list[torch.Tensor]]) -> torch.Tensor:
        from transformers import DynamicCache, EncoderDecoderCache

        both = EncoderDecoderCache(self.cache, DynamicCache(heard))
        unread = torch.zeros(1, heard[0][0].shape[2], self.head.in_features)  # Its keys and values are given.
        states = self.decoder(token, encoder_hidden_states=unread, cache=both, use_cache=True)[0]
        return self.head(states)[0, 0]


@torch.no_grad()
def save(folder: Path, name: str = "openai/whisper-tiny") -> None:
    from transformers import WhisperForConditionalGeneration

    AutoProcessor.from_pretrained(name).save_pretrained(folder)
    whisper = WhisperForConditionalGeneration.from_pretrained(name, dtype=torch.float32).eval()
    features = torch.zeros(1, whisper.config.num_mel_bins, 2 * whisper.config.max_source_positions)
    encoder = Encoder(whisper)
    torch_backend.save(encoder, features, folder / "encoder.restride")
    heard = encoder(features)
    torch_backend.save(
        Decoder(whisper, heard), (torch.zeros(1, 1, dtype=torch.int64), heard), folder / "decoder.restride"
    )


def hear(folder: Path, sound: str) -> None:
    processor = AutoProcessor.from_pretrained(folder)
    encoder, decoder = (torch_backend.load(folder / f"{half}.restride") for half in ("encoder", "decoder"))
    with wave.open(sound) as file:
        if (file.getnchannels(), file.getsampwidth()) != (1, 2):
            sys.exit("The sound must have one channel of 16 bits.")
        samples = torch.frombuffer(bytearray(file.readframes(file.getnframes())), dtype=torch.int16) / 2**15
        features = processor(samples.numpy(), sampling_rate=file.getframerate(), return_tensors="pt").input_features
    heard, tokens = encoder(features), processor.tokenizer.convert_tokens_to_ids(START)
    for position in range(LONGEST_TEXT):
        scores = decoder(torch.tensor([[tokens[position]]]), heard)
        if position + 1 == len(tokens):
            tokens.append(int(scores.argmax()))
            if tokens[-1] == processor.tokenizer.eos_token_id:
                break
    print(processor.tokenizer.decode(tokens, skip_special_tokens=True).strip())


if __name__ == "__main__":
    command, folder, *rest = sys.argv[1:]
    {"save": save, "hear": hear}[command](Path(folder), *rest)
