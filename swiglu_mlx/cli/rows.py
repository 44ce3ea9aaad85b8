"""Turn a record of the data into a row: token ids, and which of them count towards the loss."""

import json
import operator
import zlib
from bisect import bisect_right
from collections.abc import Iterator
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from .turns import Message, Render, Span, check_all_shown, find_turns, last_message, with_each_call

_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")


class Text(NamedTuple):
    text: str
    spans: list[Span] | None  # the characters that count, or None for all
    roles: list[str]  # of a chat's messages
    checksum: int  # of what the record says, as a template may add today's date


class Row(NamedTuple):
    ids: np.ndarray
    counts: np.ndarray  # for each token, whether predicting it counts
    roles: list[str]
    checksum: int


def checksum(record: Any) -> int:
    return zlib.crc32(json.dumps(record, ensure_ascii=False, sort_keys=True, default=str).encode())


def text_of(record: Any, tokenizer: Any, options: Any, features: Any) -> Text:
    """A record in one of mlx-lm's formats. ``features`` may rename their keys."""
    prompt, completion, chat, text = (
        getattr(features, f"{kind}_feature", "messages" if kind == "chat" else kind)
        for kind in ("prompt", "completion", "chat", "text")
    )
    _expect(record, dict, "a JSON object")
    if prompt in record and completion in record:
        messages = [
            {"role": "user", "content": record[prompt]},
            {"role": "assistant", "content": record[completion]},
        ]
    elif chat in record:
        messages = _expect(record[chat], list, f"{chat!r} to be a list")
    elif text not in record:
        formats = f"{prompt!r} and {completion!r}, or {chat!r}, or {text!r}"
        raise ValueError(f"expected the keys {formats}, received {list(record)}")
    elif options.mask_prompt or options.assistant_only:
        raise ValueError(f"a {text!r} row has no prompt to mask")
    else:
        _expect(record[text], str, f"{text!r} to be a string")
        return Text(record[text], None, [], checksum(record[text]))
    return _chat([*map(_message, messages)], record.get("tools"), tokenizer, options)


def _expect(value: Any, kind: Any, wanted: str) -> Any:
    if not isinstance(value, kind):
        raise ValueError(f"expected {wanted}, received {value!r:.60}")
    return value


def _message(given: Any) -> Message:
    """Exports write null for what is absent, which a template would take as present."""
    _expect(given, dict, "each message to be an object")
    message = {key: value for key, value in given.items() if value not in (None, [])}
    if "tool_calls" in message:
        message.setdefault("content", "")
    role = _expect(message.get("role"), str, "each message to have a 'role'")
    parts = message.get("content")
    if isinstance(parts, list) and all(isinstance(part, dict) and "text" in part for part in parts):
        message["content"] = "".join(part["text"] for part in parts)
    _expect(message.get("content"), str, f"text as the {role}'s 'content'")
    return message


def _chat(messages: list[Message], tools: Any, tokenizer: Any, options: Any) -> Text:
    roles = [message["role"] for message in messages]
    for role in set(roles).difference(_ROLES):
        # Some templates have roles of their own, but only these say whose turn it is.
        if options.assistant_only or role.strip(" .").lower() in _ROLES:
            raise ValueError(f"expected one of the roles {', '.join(_ROLES)}, received {role!r}")
    if not roles or (options.assistant_only and "assistant" not in roles):
        raise ValueError("no message has the role 'assistant'")
    offered = _decoded(tools) or None  # some templates would announce an empty list
    render = partial(tokenizer.apply_chat_template, tools=offered, tokenize=False)
    if any("tool_calls" in message for message in messages):
        messages = _with_arguments_for(render, messages)
    text, spans = render(messages), None
    check_all_shown(messages, render)
    if options.assistant_only:
        answers = [
            number
            for number, message in enumerate(messages)
            if message["role"] == "assistant" and message.get("weight") != 0
        ]
        spans = find_turns(messages, answers, text, render)
    elif options.mask_prompt:
        spans = last_message(messages, text, render)
    return Text(text, spans, roles, checksum([messages, tools]))


def _decoded(value: Any) -> Any:
    """Exports often hold an object as a string of JSON."""
    return json.loads(value or "{}") if isinstance(value, str) else value


def _with_arguments_for(render: Render, messages: list[Message]) -> list[Message]:
    """The messages, with their calls' arguments in the form that the template takes."""
    messages = [with_each_call(message, "arguments", _decoded) for message in messages]
    try:
        render(messages)
    except TypeError:  # a few templates, such as DeepSeek's, take only a string
        encoded = partial(json.dumps, ensure_ascii=False)
        return [with_each_call(message, "arguments", encoded) for message in messages]
    return messages


def tokenized(texts: list[Text], tokenizer: Any) -> Iterator[Row]:
    """The rows of some texts, which are all chats or all plain."""
    # mlx-lm's wrapper has no call for many texts, which runs on every core.
    encode = partial(tokenizer._tokenizer, return_attention_mask=False, verbose=False)
    encoded = encode([text.text for text in texts], add_special_tokens=not texts[0].roles)
    for index, (text, ids) in enumerate(zip(texts, encoded["input_ids"], strict=True)):
        if not text.roles:
            ids = _with_one_start_and_end(ids, tokenizer)
        counts = np.full(len(ids), text.spans is None)
        for span in text.spans or ():
            first, end = (_tokens_before(at, text.text, encoded, index, encode) for at in span)
            counts[first:end] = True
        counts[:1] = False  # nothing predicts the first token
        yield Row(np.array(ids, np.int32), counts, text.roles, text.checksum)


def _with_one_start_and_end(ids: list[int], tokenizer: Any) -> list[int]:
    start, end = tokenizer.bos_token_id, tokenizer.eos_token_id
    if ids[:2] == [start, start]:
        ids = ids[1:]
    if ids[-2:] == [end, end]:
        ids = ids[:-1]
    return ids if ids[-1:] == [end] else [*ids, end]


def _tokens_before(position: int, text: str, encoded: Any, index: int, encode: Any) -> int:
    """How many tokens lie wholly before this character."""
    ids = encoded["input_ids"][index]
    if encoded.is_fast:
        chars = encoded.encodings[index].token_to_chars
        return bisect_right(range(len(ids)), position, key=lambda token: chars(token)[1])
    # A tokenizer written in Python does not say where its tokens are.
    start = encode(text[:position], add_special_tokens=False)["input_ids"]
    return sum(takewhile(bool, map(operator.eq, ids, start)))
