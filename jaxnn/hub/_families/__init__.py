"""The built-in model architectures, with one file for each family or group of similar families.

A `Family` builds a jaxnn model from a checkpoint's config, and maps params to tensor names. The
files here use only jaxnn's public API, so each is also an example for a user's own family.
"""

from jaxnn.hub._families import (
    bert,
    gemma,
    gpt2,
    llama,
    modernbert,
    moe,
    mpnet,
    resnet,
    t5,
    vit,
    whisper,
)

# The keys are the values of `model_type` in a checkpoint's config.json.
FAMILIES = {
    "gpt2": gpt2.GPT2,
    "llama": llama.LLAMA,
    "mistral": llama.MISTRAL,
    "qwen2": llama.QWEN2,
    "qwen3": llama.QWEN3,
    "mixtral": moe.MIXTRAL,
    "qwen3_moe": moe.QWEN3_MOE,
    "gemma3_text": gemma.GEMMA3,
    "t5": t5.T5,
    "whisper": whisper.WHISPER,
    "modernbert": modernbert.MODERNBERT,
    "mpnet": mpnet.MPNET,
    "bert": bert.BERT,
    "roberta": bert.ROBERTA,
    "xlm-roberta": bert.XLM_ROBERTA,
    "distilbert": bert.DISTILBERT,
    "vit": vit.VIT,
    "dinov2": vit.DINOV2,
    "resnet": resnet.RESNET,
    "timm": resnet.TIMM_RESNET,
}
