"""Conversations as a chat template writes them, and which of their tokens belong to whom."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate, takewhile
from operator import eq
from typing import Any, NamedTuple

import numpy as np

from isotrope.errors import InputError, explained
from isotrope.paths import expanded

Messages = list[dict[str, Any]]
# Of Unicode's noncharacters, which no text holds.
_MARK = "\ufdd0"
_PROBE = [{"role": role, "content": f"qq{i}"} for i, role in enumerate(("user", "assistant") * 2)]


class RejectedChat(InputError):
    """By the template, as when two turns in a row are the user's."""


def _with_plain_content(message: dict[str, Any]) -> dict[str, Any]:
    """Most templates would write a list of parts as Python prints it."""
    content = message.get("content")
    if isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
    ):
        content = "".join(part["text"] for part in content)
    if isinstance(content, list | dict):
        raise RejectedChat("a turn holds something other than text")
    return message | {"content": content or ""}


class ChatOptions(NamedTuple):
    template: str | None = None  # a model to borrow it from, or a file
    roles: Sequence[str] = ()  # whose turns count; all, if there are none


class Chats:
    def __init__(self, tokenizer: Any, options: ChatOptions) -> None:
        self.tokenizer, self.options = tokenizer, options
        self._writer, self._template = tokenizer, None
        if options.template and (file := expanded(options.template)).is_file():
            with explained(f"cannot read {file}", OSError, ValueError):
                self._template = file.read_text(encoding="utf-8-sig")
        elif options.template:
            import transformers

            with explained(
                f"--chat-template '{options.template}' is no file, and no model to be had", Exception
            ):
                name = str(file) if file.is_dir() else options.template
                self._writer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        if options.template:
            self.text(_PROBE)

    def text(self, messages: Messages, opens_a_reply: bool = False) -> str:
        if not (self._template or self._writer.chat_template):
            raise InputError(
                f"{self.options.template or 'the model'} has no chat template; "
                "give --chat-template a model that has one, or a .jinja file"
            )
        options = {"chat_template": self._template, "tokenize": False, "add_generation_prompt": opens_a_reply}
        try:
            with explained("cannot apply the chat template", Exception):
                return self._writer.apply_chat_template(list(map(_with_plain_content, messages)), **options)
        except InputError as error:
            raise RejectedChat(str(error)) from None

    @cached_property
    def _probe_ids(self) -> list[int]:
        try:
            return self.tokenizer(self.text(_PROBE), add_special_tokens=False)["input_ids"]
        except InputError:
            return []

    def is_read_alike_by(self, tokenizer: Any) -> bool:
        return tokenizer(self.text(_PROBE), add_special_tokens=False)["input_ids"] == self._probe_ids

    def marks_turns(self, token: int) -> bool:
        return token in self._probe_ids[1:]

    def marks_every_turn(self, token: int) -> bool:
        return self._probe_ids.count(token) >= len(_PROBE) - 1

    def counted(self, messages: Messages, text: str, offsets: np.ndarray, ids: np.ndarray) -> np.ndarray:
        """Which tokens of the conversation's text are of the wanted turns, with the marker that ends each."""
        wanted, starts, ends = np.zeros(len(ids), bool), *offsets.reshape(-1, 2).T
        for start, end, role in self._spans(list(map(_with_plain_content, messages)), text):
            # Up to the marker, so that tool calls after the words count too.
            closing = np.flatnonzero((starts >= end) & (ids == self._end_markers[role == "assistant"]))
            wanted |= (ends > start) & (starts < (ends[closing[0]] if len(closing) else end))
        return wanted

    @cached_property
    def _end_markers(self) -> list[int]:
        """The token that ends the user's turns, and the assistant's, or −1."""
        text, markers = self.text(_PROBE), []
        for turn in 0, 1:
            between = text.partition(f"qq{turn}")[2].partition(f"qq{turn + 1}")[0].lstrip()
            first = self.tokenizer(between, add_special_tokens=False)["input_ids"][:2]
            markers.append(next((each for each in first if each in self.tokenizer.added_tokens_decoder), -1))
        return markers

    def _spans(self, messages: Messages, text: str) -> Iterator[tuple[int, int, str]]:
        """Templates trim and rewrite turns, so each one's end is marked, and its start found from there."""
        marked, bodies = list(messages), list[tuple[str, str]]()
        for i, message in enumerate(messages):
            role, content = str(message.get("role")).lower(), str(message["content"])
            if role in self.options.roles and (body := content.rstrip()):
                marked[i] = message | {"content": body + _MARK + content[len(body) :]}
                bodies.append((body, role))
            elif role in self.options.roles and i and message.get("tool_calls"):
                before = self.text(messages[:i], opens_a_reply=True)
                if text.startswith(before):
                    yield len(before), len(before), role
        *pieces, rest = self.text(marked).split(_MARK)
        if len("".join(pieces) + rest) != len(text) or len(pieces) != len(bodies):
            raise RejectedChat("--roles cannot find the turns in what the chat template writes")
        for piece, end, (body, role) in zip(pieces, accumulate(map(len, pieces)), bodies, strict=True):
            yield end - _common_end(piece, body), end, role


def _common_end(one: str, other: str) -> int:
    if one.endswith(other):
        return len(other)
    return sum(1 for _ in takewhile(bool, map(eq, reversed(one), reversed(other))))
