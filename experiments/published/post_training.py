"""Runs the guide to post-training, and checks its scores and its DPO losses against PyTorch.

It needs the extra `bench`, and downloads the model.
"""

import re
from pathlib import Path

import numpy as np
import peft
import torch
import transformers

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
guide = {}
page = Path(__file__).parents[2] / "docs/post_training.md"
for block in re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text("utf-8")):
    exec(block, guide)

tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
theirs = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)


def total(ids):
    ids = torch.tensor([ids])
    return -theirs(ids, labels=ids).loss * (ids.shape[1] - 1)


def margins():
    def score(prompt, reply):
        return total(tokenizer.apply_chat_template(guide["turns"](prompt, reply))["input_ids"])

    chosen, rejected = (
        map(score, guide["questions"], texts) for texts in guide["replies"].values()
    )
    return torch.stack([a - b for a, b in zip(chosen, rejected, strict=True)])


with torch.no_grad():
    expected = [total(tokenizer(guide["question"] + c)["input_ids"]) for c in guide["choices"]]
    reference = margins()
print(
    f"multiple choice: the scores differ by {abs(guide['totals'] - np.array(expected)).max():.1e}"
)

theirs = peft.get_peft_model(theirs, peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"]))
for i, block in enumerate(theirs.base_model.model.model.layers):
    for name in ("query", "value"):  # From the same start.
        start = np.array(guide["params"]["blocks"]["attention"][name]["lora_a"][i].T)
        getattr(block.self_attn, f"{name[0]}_proj").lora_A.default.weight.data = torch.tensor(start)
optimizer, losses = torch.optim.Adam([p for p in theirs.parameters() if p.requires_grad], 1e-3), []
for _ in range(3):
    optimizer.zero_grad()
    loss = -torch.nn.functional.logsigmoid(0.1 * (margins() - reference)).mean()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
print("DPO:", guide["preferring"].history["loss"], "and in PyTorch", np.float32(losses))
np.testing.assert_allclose(guide["preferring"].history["loss"], losses, atol=1e-3)
print("GRPO's rewards:", np.round(guide["rewards"], 2))
print("distillation:", guide["taught"].history["loss"][[0, -1]])
