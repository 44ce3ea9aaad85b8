"""Find a chat's turns in the text that its template gives, from that template alone.

Rendering the messages up to a turn does not always give a start of the whole text: templates drop
earlier reasoning, and end the last turn in their own way. So we put marks in place of what the
others say, and look for each turn in the gap that follows the mark before it.
"""

import json
import re
from collections.abc import Callable, Collection
from itertools import count, groupby, takewhile
from typing import Any

Message = dict[str, Any]
Render = Callable[..., str]  # (messages, add_generation_prompt=False) -> text
Span = tuple[int, int]  # of characters

_MARK = re.compile("\ue000(\\d+)\ue001")  # private-use characters, which no template writes
_PIECE = re.compile(r"<[^<>]*>|.", re.DOTALL)  # a tag, such as <think>, or one character
_LAST_PIECE = re.compile(r"(<[^<>]*>|\S)\s*\Z")


def _mark(number: int) -> str:
    return f"\ue000{number}\ue001"


def last_message(messages: list[Message], text: str, render: Render) -> list[Span]:
    """Where the last message is in ``text``, which is ``render(messages)``."""
    last = len(messages) - 1
    if text.startswith(prompt := _prompt(messages, last, render)):
        return [(len(prompt), len(text))]
    if messages[last - 1]["role"] == "assistant" != messages[last]["role"]:
        [(_, end_of_answer)] = find_turns(messages, [last - 1], text, render)
        return [(end_of_answer, len(text))]
    return find_turns(messages, [last], text, render)


def find_turns(messages: list[Message], turns: list[int], text: str, render: Render) -> list[Span]:
    """Where the messages numbered ``turns`` are, each from after its header through its end."""
    marked = _marked(messages, but=turns)
    gaps = _gaps(render(marked), text)
    spans = []
    for counts, group in groupby(range(len(messages)), key=turns.__contains__):
        if counts:
            numbers = list(group)  # neighbours are found as one
            anchor, header = _last_gap(_prompt(marked, numbers[0], render))
            offset, gap = gaps[anchor]
            start, end = len(_shared_start(header, gap)), len(gap)
            if numbers[-1] < len(messages) - 1:
                _, as_last = _last_gap(render(marked[: numbers[-1] + 1]))
                end = _end_of_turn(gap, as_last, _closing(render))
            if end <= start or (header and not start):
                raise ValueError(f"the chat template hides where message {numbers[0] + 1} is")
            spans.append((offset + start, offset + end))
    return spans


def check_all_shown(messages: list[Message], render: Render) -> None:
    """Templates pass over roles and tool calls that they do not know, without an error."""
    names = map(_mark, count(len(messages)))
    marked = [with_each_call(each, "name", lambda _: next(names)) for each in _marked(messages)]
    shown = set(_MARK.findall(render(marked)))
    for number, message in enumerate(marked, 1):
        marks = _MARK.findall(json.dumps(message, ensure_ascii=False, default=str))
        if not shown.issuperset(marks):
            what = "a tool call in" if "tool_calls" in message else f"the {message['role']!r}"
            raise ValueError(f"the model's chat template leaves out {what} message {number}")


def with_each_call(message: Message, key: str, change: Callable[[Any], Any]) -> Message:
    """The message, with this field of its tool calls changed."""

    def changed(call: dict[str, Any]) -> dict[str, Any]:
        if "function" in call:
            return {**call, "function": changed(call["function"])}
        return {**call, key: change(call.get(key, ""))}

    calls = message.get("tool_calls")
    return {**message, "tool_calls": [*map(changed, calls)]} if calls else message


def _marked(messages: list[Message], but: Collection[int] = ()) -> list[Message]:
    def needs_mark(number: int, message: Message) -> bool:
        if message["role"] == "assistant":  # templates rewrite these, so mark as few as will do
            return "tool_calls" not in message and (number - 1 in but or number + 1 in but)
        return bool(message["content"]) or message["role"] != "system"  # which may be left out

    return [
        {**message, "content": _mark(number)}
        if number not in but and needs_mark(number, message)
        else message
        for number, message in enumerate(messages)
    ]


def _prompt(messages: list[Message], number: int, render: Render) -> str:
    """The text that a model would continue with this message."""
    role = messages[number]["role"]
    if number == 0:  # a template needs at least one message
        return render([{"role": role, "content": _mark(0)}]).partition(_mark(0))[0]
    return render(messages[:number], add_generation_prompt=role == "assistant")


def _gaps(marked_text: str, text: str) -> dict[str, tuple[int, str]]:
    """For each mark, the text from there to the next, and where that starts in ``text``."""
    parts, gaps, position = ["", *_MARK.split(marked_text)], {}, 0
    for index in range(0, len(parts), 2):
        anchor, gap = parts[index : index + 2]
        find = text.rfind if index == len(parts) - 2 else text.find
        if (offset := find(gap, position)) < 0:
            raise ValueError(
                "cannot find the assistant's turns, as the chat template changes them with what "
                "the other messages say"
            )
        gaps[anchor], position = (offset, gap), offset + len(gap)
    return gaps


def _last_gap(marked_text: str) -> list[str]:
    """The last mark's number, and the text after it."""
    return ["", *_MARK.split(marked_text)][-2:]


def _shared_start(first: str, second: str) -> str:
    """The start that both have, which never ends inside a tag."""
    pairs = zip(_PIECE.finditer(first), _PIECE.finditer(second), strict=False)
    return "".join(a[0] for a, _ in takewhile(lambda pair: pair[0][0] == pair[1][0], pairs))


def _closing(render: Render) -> str:
    """What ends an answer that a user's message follows."""
    chat = [{"role": role, "content": _mark(0)} for role in 2 * ("user", "assistant")]
    between, _, at_the_end = render(chat).split(_mark(0))[-3:]
    return _shared_start(between, at_the_end) or "".join(_PIECE.findall(between)[:1])


def _end_of_turn(gap: str, as_last: str, closing: str) -> int:
    """Where the turn in ``gap`` ends, given how that gap reads if the chat stops there."""
    for whole in (as_last + closing, as_last):
        if gap.startswith(whole):
            return len(whole)
    # The template has rewritten the turn, which still ends as a plain answer does, or as it did.
    endings = [closing, *_LAST_PIECE.findall(as_last)]
    return max((gap.rfind(end) + len(end) for end in endings if end and end in gap), default=0)
