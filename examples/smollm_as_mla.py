"""Recasts SmolLM2-135M-Instruct (Apache-2.0) as a DeepSeek-V3 checkpoint: a small MLA model that chats.

    python examples/smollm_as_mla.py smollm-mla
    hybridattn compare smollm-mla --chat --prompt "What is the capital of France?"

Published MLA models have billions of parameters. This one downloads 270 MB, and still has the outliers and
attention sinks that only training gives. Nothing is trained here; the attention weights are rearranged.

SmolLM2 has grouped-query attention: 3 key heads, each serving 3 query heads. MLA instead keeps one row for
each token, made of a latent, which has no RoPE, and a rotary key, which all heads share.

- The rotary key is the three key heads side by side. A query is zero on the key heads that are not its own.
- The latent holds the values, and the few key channels that RoPE turns so slowly that they can do without it.
  That is the only approximation. The up-projection copies a key head's part to each of its query heads.
- MLA normalises the latent, and SmolLM2 does not. One huge constant channel fixes the latent's RMS, so the
  norm becomes a constant factor, which its weight undoes.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DeepseekV3Config, DeepseekV3ForCausalLM

SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"
HEADS, KEY_HEADS, HEAD_DIM = 9, 3, 64
# Of a head's 32 frequencies. The fastest of the other six turns by 0.09 radians in 1,000 tokens.
KEPT_FREQUENCIES = 26
ROPE_DIM, NOPE_DIM = 2 * KEY_HEADS * KEPT_FREQUENCIES, HEAD_DIM - 2 * KEPT_FREQUENCIES
LATENT_DIM = 256  # 228 channels of keys and values, then zeros, then the constant
CONSTANT = 16384.0  # far above any activation of the latent, and within float16's range

UNCHANGED_SETTINGS = [
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "max_position_embeddings",
    "rms_norm_eps",
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
]


def rope_parameters(source):
    """SmolLM2's frequencies, once for each key head. LongRoPE lets a config divide each by any factor."""
    theta = source.rope_parameters["rope_theta"]
    wanted = [theta ** (-2 * i / HEAD_DIM) for i in range(KEPT_FREQUENCIES)] * KEY_HEADS
    divisors = [theta ** (-2 * i / ROPE_DIM) / frequency for i, frequency in enumerate(wanted)]
    return {
        "rope_type": "longrope",
        "rope_theta": theta,
        "short_factor": divisors,
        "long_factor": divisors,
        "factor": 1.0,
        "original_max_position_embeddings": source.max_position_embeddings,
    }


def latent_config(source):
    return DeepseekV3Config(
        **{name: getattr(source, name) for name in UNCHANGED_SETTINGS},
        first_k_dense_replace=source.num_hidden_layers,  # no experts
        tie_word_embeddings=False,  # vLLM's DeepSeek models need the output head in the checkpoint.
        num_attention_heads=HEADS,
        num_key_value_heads=HEADS,
        q_lora_rank=None,
        kv_lora_rank=LATENT_DIM,
        qk_nope_head_dim=NOPE_DIM,
        qk_rope_head_dim=ROPE_DIM,
        v_head_dim=HEAD_DIM,
        attention_bias=True,  # for the constant channel
        rope_interleave=False,
        rope_parameters=rope_parameters(source),
    )


def split_by_speed(weight):
    """A query or key projection -> its fast and its slow rows, each [heads, 2, frequencies, hidden].

    RoPE pairs a channel in the first half of a head with the same one in the second half.
    """
    pairs = weight.unflatten(0, (-1, 2, HEAD_DIM // 2))
    return pairs[:, :, :KEPT_FREQUENCIES], pairs[:, :, KEPT_FREQUENCIES:]


def latent_weights(attention):
    """The state dict of an MLA layer that computes what a grouped-query layer does."""
    hidden = attention.q_proj.in_features
    # Scores are divided by the square root of a head's width, and the new heads are wider.
    fast_q, slow_q = split_by_speed(attention.q_proj.weight * ((NOPE_DIM + ROPE_DIM) / HEAD_DIM) ** 0.5)
    fast_k, slow_k = split_by_speed(attention.k_proj.weight)
    values = attention.v_proj.weight.view(KEY_HEADS, HEAD_DIM, hidden)

    share = NOPE_DIM + HEAD_DIM  # a key head's channels in the latent
    used = KEY_HEADS * share
    to_latent = torch.zeros(LATENT_DIM, hidden)
    to_latent[:used] = torch.cat([slow_k.flatten(1, 2), values], 1).view(used, hidden)
    to_rotary_key = fast_k.transpose(0, 1).reshape(ROPE_DIM, hidden)

    rotary_q = torch.zeros(HEADS, 2, KEY_HEADS, KEPT_FREQUENCIES, hidden)
    up = torch.zeros(HEADS, share, LATENT_DIM)
    for head in range(HEADS):
        key_head = head // (HEADS // KEY_HEADS)
        rotary_q[head, :, key_head] = fast_q[head]
        up[head, :, key_head * share : (key_head + 1) * share] = torch.eye(share)

    bias, norm = torch.zeros(LATENT_DIM + ROPE_DIM), torch.zeros(LATENT_DIM)
    bias[LATENT_DIM - 1] = CONSTANT
    norm[:used] = CONSTANT / LATENT_DIM**0.5  # the latent's RMS
    return {
        "q_proj.weight": torch.cat([slow_q.flatten(1, 2), rotary_q.flatten(1, 3)], 1).view(-1, hidden),
        "kv_a_proj_with_mqa.weight": torch.cat([to_latent, to_rotary_key]),
        "kv_a_proj_with_mqa.bias": bias,
        "kv_a_layernorm.weight": norm,
        "kv_b_proj.weight": up.view(-1, LATENT_DIM),
        "o_proj.weight": attention.o_proj.weight,
        "o_proj.bias": torch.zeros(hidden),
    }


@torch.no_grad()
def recast(source):
    """The DeepSeek-V3 model for a SmolLM2 model in float32, in bfloat16 as SmolLM2 is published."""
    weights = {name: weight for name, weight in source.state_dict().items() if ".self_attn." not in name}
    for index, layer in enumerate(source.model.layers):
        for name, weight in latent_weights(layer.self_attn).items():
            weights[f"model.layers.{index}.self_attn.{name}"] = weight
    model = DeepseekV3ForCausalLM.from_pretrained(
        None, config=latent_config(source.config), state_dict=weights, dtype=torch.bfloat16
    )
    model.generation_config = source.generation_config
    return model


def save_checkpoint(folder):
    recast(AutoModelForCausalLM.from_pretrained(SOURCE, dtype=torch.float32)).save_pretrained(folder)
    AutoTokenizer.from_pretrained(SOURCE).save_pretrained(folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="where to save the checkpoint")
    folder = parser.parse_args().folder
    save_checkpoint(folder)
    print(f"Saved the checkpoint in {folder}.")
