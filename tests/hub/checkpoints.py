"""A tiny Llama checkpoint that is written without jaxnn, and its logits in float64 NumPy."""

import json

import numpy as np
from safetensors.numpy import save_file
from scipy.special import expit, softmax
from tokenizers import Tokenizer, models, pre_tokenizers, processors

WORDS = ["<s>", "</s>", "user", "assistant", "a", "b", "c", "d"]
CONFIG = {
    **{"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": 8},
    **{"hidden_size": 4, "intermediate_size": 6, "num_hidden_layers": 2, "num_attention_heads": 1},
    **{"max_position_embeddings": 9, "eos_token_id": 1},
}
TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {{ m.content }} {{ eos_token }} {% endfor %}"
    "{% if add_generation_prompt %}assistant{% endif %}"
)
_BLOCK_SHAPES = {
    **{f"self_attn.{name}_proj": (4, 4) for name in "qkvo"},
    **{"mlp.gate_proj": (6, 4), "mlp.up_proj": (6, 4), "mlp.down_proj": (4, 6)},
    **{"input_layernorm": (4,), "post_attention_layernorm": (4,)},
}
_SHAPES = {"model.embed_tokens": (8, 4), "model.norm": (4,), "lm_head": (8, 4)}
_SHAPES |= {
    f"model.layers.{i}.{name}": shape for i in range(2) for name, shape in _BLOCK_SHAPES.items()
}
_rng = np.random.default_rng(0)
TENSORS = {
    f"{name}.weight": _rng.normal(0, 0.7, shape).astype("f4") for name, shape in _SHAPES.items()
}


def write_checkpoint(folder, tensors=TENSORS, template=TEMPLATE, **config):
    """Writes the weights, config and tokenizer to `folder`. `config` overrides keys of `CONFIG`."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIG | config))
    save_file(tensors, folder / "model.safetensors")
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.add_special_tokens(WORDS[:2])
    tokenizer.enable_truncation(3)  # Loading must ignore this truncation and padding.
    tokenizer.enable_padding(length=12)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"chat_template": template, "eos_token": {"content": "</s>"}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def reference_logits(ids):
    """Computes the logits of one sequence of token ids from `TENSORS`."""

    def weight(name):
        return np.float64(TENSORS[f"{name}.weight"]).T

    def norm(x, name):
        return x / np.sqrt(np.mean(x**2, axis=-1, keepdims=True) + 1e-6) * weight(name)

    x, positions = weight("model.embed_tokens").T[ids], np.arange(len(ids))
    # Rotary position embeddings, as a complex factor for each pair of features.
    rotations = np.exp(1j * positions[:, None] * [1, 0.01])
    for block in ("model.layers.0", "model.layers.1"):
        h = norm(x, f"{block}.input_layernorm")
        q, k, v = (h @ weight(f"{block}.self_attn.{name}_proj") for name in "qkv")
        q, k = ((a[:, :2] + 1j * a[:, 2:]) * rotations for a in (q, k))
        scores = np.where(positions[:, None] >= positions, (q @ k.conj().T).real / 2, -np.inf)
        x = x + softmax(scores, axis=-1) @ v @ weight(f"{block}.self_attn.o_proj")
        h = norm(x, f"{block}.post_attention_layernorm")
        gate, up = (h @ weight(f"{block}.mlp.{name}_proj") for name in ("gate", "up"))
        x = x + (gate * expit(gate) * up) @ weight(f"{block}.mlp.down_proj")
    return norm(x, "model.norm") @ weight("lm_head")
