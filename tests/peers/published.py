"""Tiny models that transformers writes, with every array perturbed."""

import numpy as np
import torch
import transformers

import jaxnn

BLOCKS = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = BLOCKS | {"vocab_size": 23, "intermediate_size": 12, "max_position_embeddings": 20}
LLAMA = TEXT | {"num_key_value_heads": 1, "pad_token_id": 0}
SIZES = {
    "GPT2": {"n_embd": 16, "n_layer": 2, "n_head": 2, "vocab_size": 23, "pad_token_id": 0},
    **dict.fromkeys(["Llama", "Mistral", "Qwen2", "Qwen3"], LLAMA),
    **dict.fromkeys(["Bert", "Roberta", "XLMRoberta"], TEXT),
    "Mixtral": LLAMA | {"num_local_experts": 3},
    "Qwen3Moe": LLAMA | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
    "Gemma3Text": LLAMA | {"head_dim": 6, "sliding_window": 3, "sliding_window_pattern": 2},
    "MPNet": TEXT,
    "ModernBert": TEXT | {"local_attention": 4, "pad_token_id": 0},
    "T5": {"vocab_size": 23, "d_model": 16, "d_kv": 6, "d_ff": 12, "num_layers": 2, "num_heads": 2}
    | {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 6}
    | {"decoder_start_token_id": 0},
    "Whisper": {"vocab_size": 23, "num_mel_bins": 5, "d_model": 16, "max_source_positions": 6}
    | {f"{side}_{n}": 2 for side in ("encoder", "decoder") for n in ("layers", "attention_heads")}
    | {"encoder_ffn_dim": 12, "decoder_ffn_dim": 10, "begin_suppress_tokens": None}
    | {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1, "decoder_start_token_id": 2},
    "DistilBert": {"dim": 16, "n_layers": 2, "n_heads": 2, "hidden_dim": 12, "vocab_size": 23},
    "ViT": BLOCKS | {"intermediate_size": 12, "image_size": 12, "patch_size": 4},
    "Dinov2": BLOCKS | {"image_size": 20, "patch_size": 4},
    "ResNet": {"embedding_size": 4, "hidden_sizes": [8, 12], "depths": [1, 3]},
}
IDS = jaxnn.pad([[5, 3, 1, 22, 7, 9, 4, 11], [8, 2, 6]])
IMAGES = np.random.default_rng(0).normal(size=(2, 12, 12, 3)).astype("f4")


def perturbed(model):
    torch.manual_seed(1)
    for array in model.parameters():
        array.data += 0.2 * torch.randn_like(array) / max(1, array[0].numel() / 16) ** 0.5
    for name, array in model.named_buffers():
        if "running_" in name:
            array += 0.3 * torch.rand_like(array)
    return model.eval()


def make(family, task, **options):
    torch.manual_seed(0)
    labels = {"num_labels": 3} if "Classification" in task else {}
    config = getattr(transformers, f"{family}Config")(**SIZES[family] | labels | options)
    return perturbed(class_of(family, task)(config))


def class_of(family, task):
    return getattr(transformers, (family + task).replace("Gemma3TextForCausal", "Gemma3ForCausal"))


def inputs_for(family, task=""):
    if family == "Whisper":
        return {"source": IMAGES.reshape(2, -1)[:, :60].reshape(2, 12, 5), "ids": IDS}
    if family == "T5" and task != "EncoderModel":
        return {"source": jaxnn.pad([[4, 2, 7], [9, 9, 3, 5, 6, 8, 2, 1, 4, 1]]), "ids": IDS}
    return IMAGES if family in ("ViT", "Dinov2", "ResNet") else IDS


@torch.no_grad()
def outputs_of(model, x):
    """In jaxnn's layout, with zeros in any padding."""
    if isinstance(x, np.ndarray):
        result = model(pixel_values=torch.tensor(x).movedim(-1, 1))
    elif isinstance(x, dict) and "source" in x:
        real = np.asarray(x["ids"].real_steps)
        result = model(**source_for(x["source"]), decoder_input_ids=torch.tensor(x["ids"].values))
    else:
        ids, types = (x["ids"], x["types"]) if isinstance(x, dict) else (x, None)
        real = np.asarray(ids.real_steps)
        # A decoder's classifier finds a row's end by this id, and not by the mask.
        filled = ids.filled(model.config.pad_token_id or 0)
        given = {"input_ids": filled, "attention_mask": real}
        given |= {} if types is None else {"token_type_ids": types.values}
        result = model(**{name: torch.tensor(np.asarray(a)).long() for name, a in given.items()})
    if "start_logits" in result:
        y = torch.stack([result.start_logits, result.end_logits], dim=-1)
        return np.where(real[..., None], y.numpy(), -np.inf)
    else:
        y = next(
            result[n] for n in ("logits", "prediction_logits", "last_hidden_state") if n in result
        )
    y = (y.movedim(1, -1) if y.ndim == 4 else y).float().numpy()
    return y * real[..., None] if y.ndim == 3 and not isinstance(x, np.ndarray) else y


def source_for(source):
    if isinstance(source, np.ndarray):
        return {"input_features": torch.tensor(source).mT}
    mask = torch.tensor(np.asarray(source.real_steps)).long()
    return {"input_ids": torch.tensor(source.values).long(), "attention_mask": mask}


def ours(pretrained, x):
    return pretrained.model.apply(pretrained.params, x, state=pretrained.state)


def agree(found, expected, tolerance=1e-5):
    assert found.shape == expected.shape
    np.testing.assert_allclose(
        found, expected, rtol=0, atol=tolerance * max(1, abs(expected[np.isfinite(expected)]).max())
    )
