"""Which tokens `examples` scores under templates of each kind, and `chat`'s options."""

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from jaxnn import hub
from tests.hub.checkpoints import write

TURN = "<s>{{ m.role }}\n{{ m.content }}{% if m.tool_calls %}{{ m.tool_calls | tojson }}{% endif %}"
TOOLS = "{% if tools is not none %}tools {{ tools | tojson }}\n{% endif %}"


def template(turn=TURN, prompt="", end="</s>\n"):
    turns = TOOLS + "{% for m in messages %}" + turn + "{{ " + repr(end) + " }}{% endfor %}"
    return turns + "{% if add_generation_prompt %}{{ '<s>assistant\\n' }}" + prompt + "{% endif %}"


def loaded(folder, text):
    write(folder, template=text, max_position_embeddings=999)
    letters = {letter: i for i, letter in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(letters, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        pre_tokenizers.ByteLevel(False),
        decoders.ByteLevel(),
    )
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    return hub.load(folder)


def turns(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(texts)]


def scored(model, messages, **options):
    x, y, weights = model.examples([turns("a", "b"), messages], **options)
    assert (x.values[1, 1:] == y.values[1, :-1]).all() and not weights[0, x.lengths[0] :].any()
    return model.tokenizer.decode(y.values[1, weights[1] > 0].tolist(), skip_special_tokens=False)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (template(), "yes</s>\nno é</s>\n"),
        (template(prompt="<think>"), "yes</s>\nno é</s>\n"),
        (template(prompt="no"), "yes</s>\nno é</s>\n"),
        (
            template(
                TURN.replace("{{ m.c", "{{ '[]' * (loop.last and m.role == 'assistant') }}{{ m.c")
            ),
            "yes</s>\n[]no é</s>\n",
        ),
        (template() + "{{ 'END' * (not add_generation_prompt) }}", "yes</s>\nno é</s>\nEND"),
    ],
    ids=["plain", "prompts alone", "a prompt like the reply", "the last turn", "an ending"],
)
def test_only_the_assistants_turns_and_their_ends_count(text, expected, tmp_path):
    assert scored(loaded(tmp_path, text), turns("yes", "yes", "no", "no é")) == expected


@pytest.mark.parametrize("prompt", ["", "<think>"])
def test_a_call_of_a_tool_counts_and_its_answer_does_not(prompt, tmp_path):
    call = {"role": "assistant", "content": None, "tool_calls": np.array([{"name": "f"}])}
    messages = [*turns("go"), call, {"role": "tool", "content": "4", "tool_calls": None}]
    found = scored(
        loaded(tmp_path, template(prompt=prompt)),
        np.array([*messages, turns("", "four")[1]]),
        tools=[{"name": "f"}],
    )
    assert found == '[{"name": "f"}]</s>\nfour</s>\n'


def test_a_template_that_hides_a_turn_raises_and_so_does_a_chat_without_one(tmp_path):
    model = loaded(tmp_path, "{{ messages[0].content }} and so on")
    with pytest.raises(ValueError, match=r"conversation 0.*message 1"):
        model.examples([turns("a", "b")])
    with pytest.raises(ValueError, match="no turn of the assistant"):
        model.examples([turns("a")])
    with pytest.raises(ValueError, match="no place for tools"):
        model.chat([turns("a")], tools=[{"name": "f"}])


def test_the_last_message_can_stay_open_and_decode_skips_only_marks(tmp_path):
    model = loaded(tmp_path, template())
    ids = model.chat([turns("a", "It is ")], continue_last=True)
    assert model.decode(ids) == ["user\na\nassistant\nIt is "]
    assert model.decode([[-100, ids.values[0, 1], -1]]) == ["u"]
    with pytest.raises(ValueError, match="no token for the id 999"):
        model.decode([[999]])
