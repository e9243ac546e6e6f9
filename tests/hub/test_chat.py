"""Tests which tokens `Pretrained.examples` trains on under various chat templates, and `chat`."""

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from jaxnn import hub
from tests.hub.checkpoints import write_checkpoint

TURN = "<s>{{ m.role }}\n{{ m.content }}{% if m.tool_calls %}{{ m.tool_calls | tojson }}{% endif %}"
TOOLS = "{% if tools is not none %}tools {{ tools | tojson }}\n{% endif %}"


def make_template(turn=TURN, prompt="", end="</s>\n"):
    """Returns a chat template. `prompt` is extra text that only the generation prompt has."""
    history = TOOLS + "{% for m in messages %}" + turn + "{{ " + repr(end) + " }}{% endfor %}"
    return (
        history + "{% if add_generation_prompt %}{{ '<s>assistant\\n' }}" + prompt + "{% endif %}"
    )


def load_with_template(folder, text):
    """Loads a tiny model with the chat template `text`, and with one token for each byte."""
    write_checkpoint(folder, template=text, max_position_embeddings=999)
    byte_ids = {letter: i for i, letter in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(byte_ids, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    return hub.load(folder)


def make_messages(*texts):
    """Returns a conversation in which the user and the assistant alternate."""
    return [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(texts)]


def get_trained_text(model, messages, **options):
    """Returns the text of the target tokens to which `examples` gives a nonzero weight."""
    x, y, weights = model.examples([make_messages("a", "b"), messages], **options)
    assert (x.values[1, 1:] == y.values[1, :-1]).all() and not weights[0, x.lengths[0] :].any()
    return model.tokenizer.decode(y.values[1, weights[1] > 0].tolist(), skip_special_tokens=False)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (make_template(), "yes</s>\nno é</s>\n"),
        (make_template(prompt="<think>"), "yes</s>\nno é</s>\n"),
        (make_template(prompt="no"), "yes</s>\nno é</s>\n"),
        (
            make_template(
                TURN.replace("{{ m.c", "{{ '[]' * (loop.last and m.role == 'assistant') }}{{ m.c")
            ),
            "yes</s>\n[]no é</s>\n",
        ),
        (make_template() + "{{ 'END' * (not add_generation_prompt) }}", "yes</s>\nno é</s>\nEND"),
    ],
    ids=[
        "plain",
        "extra text in prompts",
        "reply starts like that text",
        "extra text in the last turn",
        "extra text at the end",
    ],
)
def test_only_assistant_turns_and_their_end_tokens_are_trained_on(text, expected, tmp_path):
    assert (
        get_trained_text(
            load_with_template(tmp_path, text), make_messages("yes", "yes", "no", "no é")
        )
        == expected
    )


@pytest.mark.parametrize("prompt", ["", "<think>"])
def test_a_tool_call_is_trained_on_but_the_tool_result_is_not(prompt, tmp_path):
    call = {"role": "assistant", "content": None, "tool_calls": np.array([{"name": "f"}])}
    messages = [*make_messages("go"), call, {"role": "tool", "content": "4", "tool_calls": None}]
    actual = get_trained_text(
        load_with_template(tmp_path, make_template(prompt=prompt)),
        np.array([*messages, make_messages("", "four")[1]]),
        tools=[{"name": "f"}],
    )
    assert actual == '[{"name": "f"}]</s>\nfour</s>\n'


def test_a_hidden_or_missing_assistant_turn_and_unsupported_tools_raise(tmp_path):
    model = load_with_template(tmp_path, "{{ messages[0].content }} and so on")
    with pytest.raises(ValueError, match=r"conversation 0.*message 1"):
        model.examples([make_messages("a", "b")])
    with pytest.raises(ValueError, match="no assistant turn"):
        model.examples([make_messages("a")])
    with pytest.raises(ValueError, match="does not support tools"):
        model.chat([make_messages("a")], tools=[{"name": "f"}])


def test_the_last_message_can_stay_open_and_decode_skips_only_placeholder_ids(tmp_path):
    model = load_with_template(tmp_path, make_template())
    ids = model.chat([make_messages("a", "It is ")], continue_last=True)
    assert model.decode(ids) == ["user\na\nassistant\nIt is "]
    assert model.decode([[-100, ids.values[0, 1], -1]]) == ["u"]
    with pytest.raises(ValueError, match="no token for the id 999"):
        model.decode([[999]])
