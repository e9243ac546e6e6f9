"""Chat templates, and where the assistant's turns lie in what they give."""

import datetime
import functools
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from jaxnn._core.types import Json, Unchecked
from jaxnn.hub import _tokenizer
from jaxnn.hub._family import Config
from jaxnn.hub._source import Source, library

TEMPLATE, FURTHER = "chat_template.jinja", "additional_chat_templates"
_MARK = "JAXNN0MARK0FOR0A0TURN"
Messages = list[dict[str, Json]]
Render = Callable[[Messages, bool], str]  # With the flag, it is ready for the assistant's turn.


def read_files(source: Source) -> dict[str, bytes]:
    files = source.contents(TEMPLATE)
    return files and files | source.within(FURTHER, ["tool_use.jinja", "rag.jinja"])


def _plain(value: Unchecked) -> Json:
    """As JSON data. Read from Parquet, lists are arrays."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return _plain(value.tolist())
    return list(map(_plain, value)) if isinstance(value, list | tuple) else value


def as_conversations(conversations: Unchecked) -> list[Messages]:
    """Without the keys that hold None, which a table adds to each message that lacks them."""
    every = _plain(list(conversations))
    every = [every] if every and isinstance(every[0], dict) else every
    for messages in every or [[]]:
        is_list = isinstance(messages, list) and bool(messages)
        if not is_list or not all(isinstance(m, dict) and "role" in m for m in messages):
            raise TypeError(
                'a conversation is a list such as [{"role": "user", "content": "Hello"}], but got '
                f"{messages!r}."
            )
    return [list(map(_message, messages)) for messages in every]


def _message(given: dict[str, Json]) -> dict[str, Json]:
    message = {key: value for key, value in given.items() if value is not None}
    thoughts = [message[k] for k in ("reasoning_content", "reasoning", "thinking") if k in message]
    if not thoughts:
        return message
    return {"thinking": thoughts[0], **message, "reasoning_content": thoughts[0]}


def renderer(config: Config, files: Mapping[str, bytes], tools: Unchecked) -> Render:
    options, tools = _tokenizer.settings(config, files), _plain(tools)
    if tools is not None and not (isinstance(tools, list) and all(type(t) is dict for t in tools)):
        raise TypeError(f"tools must be a list of JSON schemas, each a dict, but got {tools!r}.")
    listed = options.get("chat_template") or []
    by_name: Json = {"default": listed} if isinstance(listed, str) else listed
    if isinstance(listed, list):
        by_name = {each["name"]: each["template"] for each in listed}
    if TEMPLATE in files:
        named = {name: text.decode() for name, text in files.items() if name.startswith(FURTHER)}
        by_name = {os.path.basename(name).removesuffix(".jinja"): t for name, t in named.items()}
        by_name["default"] = files[TEMPLATE].decode()
    if not (text := (tools is not None and by_name.get("tool_use")) or by_name.get("default")):
        raise ValueError("the checkpoint has no chat template. Use encode.")
    if tools and "tools" not in text:
        raise ValueError("the checkpoint's chat template has no place for tools.")

    def render(messages: Messages, is_prompt: bool) -> str:
        try:
            return str(
                _sandboxed(text).render(
                    _tokenizer.special_tokens(options),
                    messages=messages,
                    tools=tools,
                    documents=None,
                    add_generation_prompt=is_prompt,
                )
            )
        except (library("jinja2").TemplateError, TypeError) as error:
            raise ValueError(f"the chat template failed: {error}") from error

    return render


def left_open(render: Render, messages: Messages) -> str:
    """The text up to the last word of the last message."""
    if not isinstance(content := messages[-1].get("content"), str):
        raise ValueError("continue_last needs a last message whose content is text.")
    text = render([*messages[:-1], messages[-1] | {"content": f"{content}{_MARK} "}], False)
    before, mark, after = text.rpartition(_MARK)
    if not mark:
        raise ValueError("the chat template leaves out the last message, so it cannot go on.")
    return before if after.startswith(" ") else before.rstrip()  # The template trims, if not.


def assistant_spans(render: Render, messages: Messages, tags: list[str]) -> Iterator[range]:
    """The characters of each of the assistant's turns, with what closes it.

    `tags` are the tokenizer's added tokens.
    """
    whole = render(messages, False)
    for i in (i for i, message in enumerate(messages) if message["role"] == "assistant"):
        upto = render(messages[: i + 1], False)
        marked = [*messages[:i], {"role": "assistant", "content": _MARK}, *messages[i + 1 :]]
        prompt = render(messages[:i], True) if i else None
        if (
            prompt is not None
            and upto.startswith(prompt)
            and _grows(render, marked, i, upto, whole)
        ):
            span = range(len(prompt), len(upto))
        else:
            span = _by_a_mark(render, marked, i, whole, tags)
        if not span:
            raise ValueError(
                f"the chat template does not show where message {i}, the assistant's, lies in the "
                "text, so it cannot be scored alone."
            )
        yield span


def tokens_within(encoding: Unchecked, spans: list[range]) -> np.ndarray:
    """A token counts if it ends within a span. So does one that joins its first word to a space."""
    starts, ends = np.array(encoding.offsets).reshape(-1, 2).T
    # A tokenizer may leave spaces out of its offsets, so that a token of spaces has no extent.
    ends = np.where(ends == starts, np.append(starts[1:], ends[-1:]), ends)
    return np.any([(ends > span.start) & (ends <= span.stop) for span in spans], axis=0)


def _grows(render: Render, marked: Messages, i: int, upto: str, whole: str) -> bool:
    """Whether later messages only add to the text, and the prompt ends before the turn's words."""
    is_outside = render(marked[: i + 1], False).startswith(render(marked[:i], True))
    return is_outside and whole.startswith(upto)


def _by_a_mark(render: Render, marked: Messages, i: int, whole: str, tags: list[str]) -> range:
    """For a template that changes earlier text, or adds some to prompts alone.

    A mark stands in for the turn. What lies around the mark must lie around the turn too.
    """
    before, mark, after = render(marked, False).partition(_MARK)
    last = render(marked[: i + 1], False).partition(_MARK)[2]  # What closes it at a text's end.
    closing = os.path.commonprefix([after, last])  # noqa: RUF071 (These are texts.)
    if closing != last:  # It must not end within the next turn's first tag.
        ends = [closing.rindex(tag) + len(tag) for tag in [*tags, "\n"] if tag in closing]
        closing = closing[: max(ends, default=0)]
    if not mark or _MARK in after or not (whole.startswith(before) and whole.endswith(after)):
        return range(0)
    return range(len(before), len(whole) - len(after) + len(closing))


@functools.lru_cache(maxsize=8)
def _sandboxed(text: str) -> Unchecked:
    """The template, with the helpers that transformers gives one."""

    def refuse(message: str) -> None:
        raise library("jinja2").TemplateError(message)

    environment = library("jinja2.sandbox").ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.globals["raise_exception"] = refuse
    environment.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
    environment.filters["tojson"] = lambda value, ensure_ascii=False, **options: json.dumps(
        value, ensure_ascii=ensure_ascii, **options
    )
    # The tag `generation` only marks the assistant's words, so an empty scope can take its place.
    return environment.from_string(re.sub(r"({%[-+]?\s*(?:end)?)generation\b", r"\1with", text))
