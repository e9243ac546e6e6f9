"""Tiny random models from transformers, and helpers for comparing jaxnn's outputs with theirs.

`family` and `task` are the two halves of a class name in transformers, such as BertForMaskedLM.
"""

import numpy as np
import torch
import transformers

import jaxnn

BLOCK_SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT_SIZES = BLOCK_SIZES | {
    "vocab_size": 23,
    "intermediate_size": 12,
    "max_position_embeddings": 20,
}
LLAMA_SIZES = TEXT_SIZES | {"num_key_value_heads": 1, "pad_token_id": 0}
SIZES = {
    "GPT2": {"n_embd": 16, "n_layer": 2, "n_head": 2, "vocab_size": 23, "pad_token_id": 0},
    **dict.fromkeys(["Llama", "Mistral", "Qwen2", "Qwen3"], LLAMA_SIZES),
    **dict.fromkeys(["Bert", "Roberta", "XLMRoberta"], TEXT_SIZES),
    "Mixtral": LLAMA_SIZES | {"num_local_experts": 3},
    "Qwen3Moe": LLAMA_SIZES
    | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
    "Gemma3Text": LLAMA_SIZES | {"head_dim": 6, "sliding_window": 3, "sliding_window_pattern": 2},
    "MPNet": TEXT_SIZES,
    "ModernBert": TEXT_SIZES | {"local_attention": 4, "pad_token_id": 0},
    "T5": {"vocab_size": 23, "d_model": 16, "d_kv": 6, "d_ff": 12, "num_layers": 2, "num_heads": 2}
    | {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 6}
    | {"decoder_start_token_id": 0},
    "Whisper": {"vocab_size": 23, "num_mel_bins": 5, "d_model": 16, "max_source_positions": 6}
    | {f"{side}_{n}": 2 for side in ("encoder", "decoder") for n in ("layers", "attention_heads")}
    | {"encoder_ffn_dim": 12, "decoder_ffn_dim": 10, "begin_suppress_tokens": None}
    | {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1, "decoder_start_token_id": 2},
    "DistilBert": {"dim": 16, "n_layers": 2, "n_heads": 2, "hidden_dim": 12, "vocab_size": 23},
    "ViT": BLOCK_SIZES | {"intermediate_size": 12, "image_size": 12, "patch_size": 4},
    "Dinov2": BLOCK_SIZES | {"image_size": 20, "patch_size": 4},
    "ResNet": {"embedding_size": 4, "hidden_sizes": [8, 12], "depths": [1, 3]},
}
IDS = jaxnn.pad([[5, 3, 1, 22, 7, 9, 4, 11], [8, 2, 6]])
IMAGES = np.random.default_rng(0).normal(size=(2, 12, 12, 3)).astype("f4")


def perturb(model):
    """Adds noise to every array, so that a misplaced bias or norm scale changes the outputs."""
    torch.manual_seed(1)
    for array in model.parameters():
        array.data += 0.2 * torch.randn_like(array) / max(1, array[0].numel() / 16) ** 0.5
    for name, array in model.named_buffers():
        if "running_" in name:
            array += 0.3 * torch.rand_like(array)
    return model.eval()


def make_torch_model(family, task, **options):
    """Returns a tiny model with perturbed arrays. `options` override keys of its config."""
    torch.manual_seed(0)
    labels = {"num_labels": 3} if "Classification" in task else {}
    config = getattr(transformers, f"{family}Config")(**SIZES[family] | labels | options)
    return perturb(get_torch_class(family, task)(config))


def get_torch_class(family, task):
    return getattr(transformers, (family + task).replace("Gemma3TextForCausal", "Gemma3ForCausal"))


def get_inputs(family, task=""):
    """Returns a batch of two inputs for this model, in jaxnn's format."""
    if family == "Whisper":
        return {"source": IMAGES.reshape(2, -1)[:, :60].reshape(2, 12, 5), "ids": IDS}
    if family == "T5" and task != "EncoderModel":
        return {"source": jaxnn.pad([[4, 2, 7], [9, 9, 3, 5, 6, 8, 2, 1, 4, 1]]), "ids": IDS}
    return IMAGES if family in ("ViT", "Dinov2", "ResNet") else IDS


@torch.no_grad()
def run_torch(model, x):
    """Runs a PyTorch model on jaxnn's inputs. The outputs have jaxnn's layout and padding."""
    if isinstance(x, np.ndarray):
        result = model(pixel_values=torch.tensor(x).movedim(-1, 1))
    elif isinstance(x, dict) and "source" in x:
        mask = np.asarray(x["ids"].real_steps)
        result = model(
            **to_torch_encoder_inputs(x["source"]), decoder_input_ids=torch.tensor(x["ids"].values)
        )
    else:
        ids, types = (x["ids"], x["types"]) if isinstance(x, dict) else (x, None)
        mask = np.asarray(ids.real_steps)
        # A decoder's classifier finds a sequence's end by the padding id, and not by the mask.
        filled = ids.filled(model.config.pad_token_id or 0)
        inputs = {"input_ids": filled, "attention_mask": mask}
        inputs |= {} if types is None else {"token_type_ids": types.values}
        result = model(**{name: torch.tensor(np.asarray(a)).long() for name, a in inputs.items()})
    if "start_logits" in result:
        y = torch.stack([result.start_logits, result.end_logits], dim=-1)
        return np.where(mask[..., None], y.numpy(), -np.inf)
    y = next(result[n] for n in ("logits", "prediction_logits", "last_hidden_state") if n in result)
    y = (y.movedim(1, -1) if y.ndim == 4 else y).float().numpy()
    return y * mask[..., None] if y.ndim == 3 and not isinstance(x, np.ndarray) else y


def to_torch_encoder_inputs(source):
    if isinstance(source, np.ndarray):
        return {"input_features": torch.tensor(source).mT}
    mask = torch.tensor(np.asarray(source.real_steps)).long()
    return {"input_ids": torch.tensor(source.values).long(), "attention_mask": mask}


def run_jaxnn(pretrained, x):
    return pretrained.model.apply(pretrained.params, x, state=pretrained.state)


def assert_close(actual, expected, tolerance=1e-5):
    """Compares with a tolerance that is relative to the largest finite expected value."""
    assert actual.shape == expected.shape
    np.testing.assert_allclose(
        actual,
        expected,
        rtol=0,
        atol=tolerance * max(1, abs(expected[np.isfinite(expected)]).max()),
    )
