"""A transformers model of the Llama family, run by llama.cpp."""

import ctypes
import os

import gguf
import llama_cpp as lib
import torch

TYPES = {"float32": "F32", "int8": "Q8_0", "int4": "Q4_0"}
NAMES = {
    "model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output", "model.layers": "blk",
    "input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm", "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k", "self_attn.v_proj": "attn_v", "self_attn.o_proj": "attn_output",
    "mlp.gate_proj": "ffn_gate", "mlp.up_proj": "ffn_up", "mlp.down_proj": "ffn_down",
}  # fmt: skip
_SILENCE = lib.llama_log_callback(lambda *_: None)  # The library keeps no reference to it.


def write_gguf(model, precision, path):
    """With no tokenizer. As in llama.cpp's own Q4_0 files, the output layer keeps more bits."""
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    for name, weight in model.named_parameters():
        for ours, theirs in NAMES.items():
            name = name.replace(ours, theirs)
        if "attn_q" in name or "attn_k" in name:  # llama.cpp rotates neighbours, and transformers halves.
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        bits = "int8" if precision == "int4" and not name.startswith("blk") else precision
        kind = gguf.GGMLQuantizationType[TYPES["float32" if weight.ndim == 1 else bits]]
        writer.add_tensor(name, gguf.quantize(weight.detach().numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def decoder(path, vocabulary, length):
    """A function from a list of tokens and the place of the first to the scores after the last `scored` of them."""
    lib.llama_log_set(_SILENCE, ctypes.c_void_p())
    lib.llama_backend_init()
    settings = lib.llama_context_default_params()
    settings.n_ctx = settings.n_batch = length
    settings.n_threads = settings.n_threads_batch = torch.get_num_threads()
    model = lib.llama_model_load_from_file(os.fsencode(path), lib.llama_model_default_params())
    context, batch = lib.llama_init_from_model(model, settings), lib.llama_batch_init(length, 0, 1)

    def decode(tokens, start, scored=1):
        if not start:
            lib.llama_memory_clear(lib.llama_get_memory(context), False)
        batch.n_tokens = len(tokens)
        for n, token in enumerate(tokens):
            batch.token[n], batch.pos[n], batch.n_seq_id[n], batch.seq_id[n][0] = token, start + n, 1, 0
            batch.logits[n] = n >= len(tokens) - scored
        if status := lib.llama_decode(context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        scores = ctypes.cast(lib.llama_get_logits(context), ctypes.POINTER(ctypes.c_float * (scored * vocabulary)))
        return torch.frombuffer(scores.contents, dtype=torch.float32).view(scored, vocabulary)

    return decode
