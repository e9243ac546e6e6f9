"""The same work in eager PyTorch, under bfloat16 autocast and with fused AdamW."""

import functools
import itertools
import sys
from collections.abc import Callable, Generator
from typing import Any

from experiments.benchmarks.common import optional, torch_and_device

TOKENS = 32  # In a reply.


def prepared(
    name: str, *sizes: Any, **options: Any
) -> Generator[tuple[Callable[[], Any], int], None, None]:
    """Gives one call and how many steps or tokens it makes, or nothing if a library is missing."""
    if not (torch_and_device() and (models := optional("transformers"))):
        return
    torch, device = torch_and_device()
    models.logging.set_verbosity_error()
    with torch.device(device):
        model, compute = getattr(sys.modules[__name__], f"_{name}")(
            torch, models, *sizes, **options
        )
    is_trained = name not in ("scoring", "token")
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def call() -> float:
        with torch.autocast(device, torch.bfloat16), torch.set_grad_enabled(is_trained):
            result = compute(model.train(is_trained))
        if is_trained:
            result.backward()
            optimizer.step()
            optimizer.zero_grad()
        return float(result.detach())  # It waits for the device.

    try:
        yield call, TOKENS if name == "token" else 1
    finally:
        optimizer.state.clear()
        model.to("meta")
        torch.cuda.empty_cache()


def _loss_of(**inputs: Any) -> Callable[[Any], Any]:
    return lambda model: model(**inputs).loss


def _encoder(width: int, depth: int, heads: int) -> dict[str, Any]:
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": depth}
    return sizes | {"num_attention_heads": heads, "attention_probs_dropout_prob": 0.0}


def _transformer(torch: Any, models: Any, *sizes: int, rows: int, steps: int) -> Any:
    """GPT-2, which has the same products, but learned positions and layer norms."""
    config = dict(zip(("vocab_size", "n_embd", "n_layer", "n_head"), sizes, strict=True))
    config |= dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    config = models.GPT2Config(**config, activation_function="gelu_pytorch_tanh", use_cache=False)
    ids = torch.randint(100, (rows, steps))
    return models.GPT2LMHeadModel(config), _loss_of(input_ids=ids, labels=ids)


def _bert(torch: Any, models: Any, *sizes: int, rows: int, steps: int) -> Any:
    model = models.BertForSequenceClassification(models.BertConfig(**_encoder(*sizes)))
    ids = torch.randint(100, (rows, steps))
    return model, _loss_of(input_ids=ids, attention_mask=ids >= 0, labels=torch.ones(rows).long())


def _images(torch: Any, rows: int, side: int) -> Callable[[Any], Any]:
    images = torch.rand(rows, 3, side, side).to(memory_format=torch.channels_last)
    return _loss_of(pixel_values=images, labels=torch.ones(rows).long())


def _vit(torch: Any, models: Any, *sizes: int, rows: int, side: int) -> Any:
    config = models.ViTConfig(**_encoder(*sizes), image_size=side, num_labels=1000)
    return models.ViTForImageClassification(config), _images(torch, rows, side)


def _resnet(torch: Any, models: Any, depths: list[int], width: int, rows: int, side: int) -> Any:
    widths = {"embedding_size": width, "hidden_sizes": [4 * width << i for i in range(len(depths))]}
    config = models.ResNetConfig(depths=depths, num_labels=1000, **widths)
    model = models.ResNetForImageClassification(config).to(memory_format=torch.channels_last)
    return model, _images(torch, rows, side)


def _scoring(torch: Any, _models: Any, widths: list[int], rows: int) -> Any:
    pairs = ((torch.nn.Linear(*pair), torch.nn.ReLU()) for pair in itertools.pairwise(widths))
    x, labels = torch.rand(rows, widths[0]), torch.ones(rows).long()

    def score(model: Any) -> Any:
        logits = model(x)
        right = (logits.argmax(-1) == labels).float().mean()
        return torch.nn.functional.cross_entropy(logits, labels) + right

    return torch.nn.Sequential(*[*itertools.chain(*pairs)][:-1]), score


def _token(torch: Any, models: Any, config: dict[str, Any]) -> Any:
    model = models.LlamaForCausalLM(models.LlamaConfig(**config)).bfloat16()
    lengths = dict.fromkeys(("min_new_tokens", "max_new_tokens"), TOKENS)
    reply = functools.partial(model.generate, torch.ones(1, 8).long(), pad_token_id=0, **lengths)
    return model, lambda _: reply().sum()
