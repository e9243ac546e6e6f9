"""One file for each family, or for a few that differ in little."""

from jaxnn.hub._families import (
    bert,
    gemma,
    gpt2,
    llama,
    mixtures,
    modernbert,
    mpnet,
    resnet,
    t5,
    vit,
    whisper,
)

# By a config's `model_type`.
FAMILIES = {
    "gpt2": gpt2.GPT2,
    "llama": llama.LLAMA,
    "mistral": llama.MISTRAL,
    "qwen2": llama.QWEN2,
    "qwen3": llama.QWEN3,
    "mixtral": mixtures.MIXTRAL,
    "qwen3_moe": mixtures.QWEN3_MOE,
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
    "resnet": resnet.MICROSOFT,
    "timm": resnet.TIMM,
}
