"""Renders conversations with a checkpoint's chat template, and locates the assistant's turns.

A chat template is Jinja code that turns a list of messages into one text. Training needs to know
which tokens the assistant wrote, but a template does not report that. So this file renders variants
of a conversation, and compares the texts. A turn is the text of one message.
"""

from __future__ import annotations

import datetime
import functools
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Protocol

import numpy as np

from jaxnn._core.types import Json
from jaxnn.hub import _tokenizer
from jaxnn.hub._source import AuxFiles, Source, import_optional
from jaxnn.hub.family import Config

if TYPE_CHECKING:
    from jinja2 import Template
    from tokenizers import Encoding

TEMPLATE_FILE = "chat_template.jinja"
_EXTRA_TEMPLATES_FOLDER = "additional_chat_templates"
# Text that no real message contains, to put into a message and find again in the rendered text.
_MARKER = "JAXNN0MARK0FOR0A0TURN"
_REASONING_KEYS = "reasoning_content", "reasoning", "thinking"

Messages = list[dict[str, Json]]


class Renderer(Protocol):
    """A function that applies the chat template to one conversation.

    With `add_generation_prompt`, the text ends with the tokens that open the assistant's reply.
    """

    def __call__(self, messages: Messages, *, add_generation_prompt: bool) -> str: ...


def read_files(source: Source) -> dict[str, bytes]:
    """Returns the contents of the checkpoint's template files, by name."""
    files = source.read_files(TEMPLATE_FILE)
    if not files:
        return {}
    return files | source.read_subfolder(_EXTRA_TEMPLATES_FOLDER, ["tool_use.jinja", "rag.jinja"])


def _as_json_types(value: object) -> Json:
    """Converts nested data to dicts, lists and scalars. Data from Parquet has arrays for lists."""
    if isinstance(value, Mapping):
        return {key: _as_json_types(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return _as_json_types(value.tolist())
    return list(map(_as_json_types, value)) if isinstance(value, list | tuple) else value


def as_conversations(conversations: Iterable[object]) -> list[Messages]:
    """Validates one or more conversations, and returns each as a list of message dicts."""
    chats = _as_json_types(list(conversations))
    if chats and isinstance(chats[0], dict):  # The user passed a single conversation.
        chats = [chats]
    for messages in chats or [[]]:  # No conversation at all raises the same error as an empty one.
        is_nonempty_list = isinstance(messages, list) and bool(messages)
        if not is_nonempty_list or not all(isinstance(m, dict) and "role" in m for m in messages):
            raise TypeError(
                'a conversation is a list such as [{"role": "user", "content": "Hello"}], but got '
                f"{messages!r}."
            )
    return [list(map(_normalize_message, messages)) for messages in chats]


def _normalize_message(message: dict[str, Json]) -> dict[str, Json]:
    """Drops keys whose value is None, and copies any reasoning to the keys that templates read."""
    # Messages from a table all have the same keys, with None where a message lacks a value.
    message = {key: value for key, value in message.items() if value is not None}
    reasoning = [message[key] for key in _REASONING_KEYS if key in message]
    if not reasoning:
        return message
    return {"thinking": reasoning[0], **message, "reasoning_content": reasoning[0]}


def _get_templates(settings: Config, files: AuxFiles) -> dict[str, str]:
    """Returns the templates by name, from their own files or else from the tokenizer's settings."""
    if TEMPLATE_FILE in files:
        templates = {
            os.path.basename(name).removesuffix(".jinja"): content.decode()
            for name, content in files.items()
            if name.startswith(_EXTRA_TEMPLATES_FOLDER)
        }
        return templates | {"default": files[TEMPLATE_FILE].decode()}
    in_settings = settings.get("chat_template") or []
    if isinstance(in_settings, str):
        return {"default": in_settings}
    if isinstance(in_settings, list):
        return {entry["name"]: entry["template"] for entry in in_settings}
    return in_settings


def make_renderer(config: Config, files: AuxFiles, tools: object) -> Renderer:
    """Returns a function that applies the checkpoint's chat template, with these tool schemas."""
    settings, tools = _tokenizer.get_settings(config, files), _as_json_types(tools)
    if tools is not None and not (isinstance(tools, list) and all(type(t) is dict for t in tools)):
        raise TypeError(f"tools must be a list of JSON schemas, each a dict, but got {tools!r}.")
    templates = _get_templates(settings, files)
    tool_template = templates.get("tool_use") if tools is not None else None
    template = tool_template or templates.get("default")
    if not template:
        raise ValueError("the checkpoint has no chat template. Use Pretrained.encode.")
    if tools and "tools" not in template:
        raise ValueError("the checkpoint's chat template does not support tools.")

    def render(messages: Messages, *, add_generation_prompt: bool) -> str:
        try:
            text = _compile_template(template).render(
                _tokenizer.get_special_tokens(settings),
                messages=messages,
                tools=tools,
                documents=None,
                add_generation_prompt=add_generation_prompt,
            )
        except (import_optional("jinja2").TemplateError, TypeError) as error:
            raise ValueError(f"the chat template failed: {error}") from error
        return str(text)

    return render


def render_with_last_message_open(render: Renderer, messages: Messages) -> str:
    """Returns the rendered text up to the end of the last message's content, with no end token."""
    content = messages[-1].get("content")
    if not isinstance(content, str):
        raise ValueError("continue_last=True needs a last message whose content is text.")
    marked_message = messages[-1] | {"content": f"{content}{_MARKER} "}
    text = render([*messages[:-1], marked_message], add_generation_prompt=False)
    before, marker, after = text.rpartition(_MARKER)
    if not marker:
        raise ValueError("the chat template omits the last message, so it cannot be continued.")
    # If the space after the marker is gone, the template strips each message's trailing whitespace.
    return before if after.startswith(" ") else before.rstrip()


def find_assistant_spans(
    render: Renderer, messages: Messages, added_tokens: list[str]
) -> Iterator[range]:
    """Yields the character range of each assistant turn in the text, including its end tokens.

    `added_tokens` are the texts of the tokenizer's added tokens, such as `<|im_end|>`.
    """
    full_text = render(messages, add_generation_prompt=False)
    for i, message in enumerate(messages):
        if message["role"] != "assistant":
            continue
        # The same conversation, with the marker as the only content of this turn.
        marked = [*messages[:i], {"role": "assistant", "content": _MARKER}, *messages[i + 1 :]]
        span = _find_span_by_prefixes(render, messages, marked, i, full_text)
        if span is None:
            span = _find_span_by_marker(render, marked, i, full_text, added_tokens)
        if not span:
            raise ValueError(
                f"the assistant's message {i} cannot be located in the chat template's output, so "
                "the loss cannot be restricted to it."
            )
        yield span


def _find_span_by_prefixes(
    render: Renderer, messages: Messages, marked: Messages, i: int, full_text: str
) -> range | None:
    """Locates turn `i` as the text that it appends to the prompt for that turn.

    `marked` is `messages` with `_MARKER` as the content of turn `i`. Returns None unless the
    template only ever appends to its text as messages are added.
    """
    through_turn = render(messages[: i + 1], add_generation_prompt=False)
    prompt = render(messages[:i], add_generation_prompt=True) if i > 0 else None
    if prompt is None or not through_turn.startswith(prompt):
        return None
    # A prompt may end with extra text that the real reply happens to start with. The marker cannot
    # start with that text, so check again with the marker as the reply.
    marked_through_turn = render(marked[: i + 1], add_generation_prompt=False)
    if not marked_through_turn.startswith(prompt) or not full_text.startswith(through_turn):
        return None
    return range(len(prompt), len(through_turn))


def _find_span_by_marker(
    render: Renderer, marked: Messages, i: int, full_text: str, added_tokens: list[str]
) -> range:
    """Locates turn `i` by the text around the marker, or returns an empty range if that fails.

    This handles templates that rewrite earlier turns, or that add text only to prompts. The text
    before and after the marker must also come before and after the real turn.
    """
    before, marker, after = render(marked, add_generation_prompt=False).partition(_MARKER)
    # The turn's end tokens are the text that follows it whether or not it is the last turn.
    after_if_last = render(marked[: i + 1], add_generation_prompt=False).partition(_MARKER)[2]
    turn_end = os.path.commonprefix([after, after_if_last])  # noqa: RUF071 (These are not paths.)
    if turn_end != after_if_last:
        # The common prefix may stop inside the next turn's first token. Cut it after the last
        # complete added token or newline.
        boundaries = [
            turn_end.rindex(token) + len(token)
            for token in [*added_tokens, "\n"]
            if token in turn_end
        ]
        turn_end = turn_end[: max(boundaries, default=0)]
    has_one_marker = marker and _MARKER not in after
    if not (has_one_marker and full_text.startswith(before) and full_text.endswith(after)):
        return range(0)
    return range(len(before), len(full_text) - len(after) + len(turn_end))


def get_token_mask(encoding: Encoding, spans: list[range]) -> np.ndarray:
    """Returns, for each token, whether its last character lies in one of the character ranges.

    The last character decides, because a turn's first token may include the space before the turn.
    """
    starts, ends = np.array(encoding.offsets).reshape(-1, 2).T
    # A tokenizer may trim spaces from its offsets, which leaves a token of only spaces empty. Such
    # a token ends where the next one starts.
    ends = np.where(ends == starts, np.append(starts[1:], ends[-1:]), ends)
    return np.any([(ends > span.start) & (ends <= span.stop) for span in spans], axis=0)


@functools.lru_cache(maxsize=8)
def _compile_template(template: str) -> Template:
    """Compiles a template in Jinja's sandbox, with the helpers that transformers provides."""

    def raise_exception(message: str) -> None:
        raise import_optional("jinja2").TemplateError(message)

    environment = import_optional("jinja2.sandbox").ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.globals["raise_exception"] = raise_exception
    environment.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
    environment.filters["tojson"] = lambda value, ensure_ascii=False, **options: json.dumps(
        value, ensure_ascii=ensure_ascii, **options
    )
    # transformers has a custom tag, `{% generation %}`, that only marks the assistant's text.
    # Replace it by Jinja's `{% with %}`, which renders its body unchanged.
    template = re.sub(r"({%[-+]?\s*(?:end)?)generation\b", r"\1with", template)
    return environment.from_string(template)
