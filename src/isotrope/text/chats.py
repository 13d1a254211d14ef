"""Conversations as a chat template writes them, and which of their tokens belong to whom."""

from collections.abc import Sequence
from functools import cached_property
from itertools import takewhile
from operator import eq
from typing import Any, NamedTuple

import numpy as np

from isotrope.errors import InputError, explained
from isotrope.paths import expanded

Messages = list[dict[str, Any]]
# Of Unicode's noncharacters, which no text holds.
_MARK = "\ufdd0"
_PROBE = [{"role": role, "content": "a"} for role in ("user", "assistant") * 2]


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

    def text(self, messages: Messages) -> str:
        if not (self._template or self._writer.chat_template):
            raise InputError(
                f"{self.options.template or 'the model'} has no chat template; "
                "give --chat-template a model that has one, or a .jinja file"
            )
        with explained("cannot apply the chat template", Exception):
            return self._writer.apply_chat_template(messages, chat_template=self._template, tokenize=False)

    @cached_property
    def _probe_ids(self) -> list[int]:
        try:
            return self.tokenizer(self.text(_PROBE), add_special_tokens=False)["input_ids"]
        except InputError:
            return []

    def marks_turns(self, token: int) -> bool:
        return token in self._probe_ids[1:]

    def marks_every_turn(self, token: int) -> bool:
        return self._probe_ids.count(token) >= len(_PROBE) - 1

    def counted(self, messages: Messages, text: str, offsets: np.ndarray, ids: np.ndarray) -> np.ndarray:
        """Which tokens of the conversation's text are of the wanted turns, with the marker that ends each."""
        wanted, starts, ends = np.zeros(len(ids), bool), *offsets.reshape(-1, 2).T
        for start, end in self._spans(messages, text):
            wanted |= (ends > start) & (starts < end)
            following = np.flatnonzero(starts >= end)[:1]
            wanted[following] |= np.isin(ids[following], self._added_ids)
        return wanted

    @cached_property
    def _added_ids(self) -> list[int]:
        return list(self.tokenizer.added_tokens_decoder)

    def _spans(self, messages: Messages, text: str) -> list[tuple[int, int]]:
        """Templates trim and rewrite turns, so each one's end is marked, and its start found from there."""
        marked, contents = [], list[str]()

        def mark(content: Any) -> Any:
            if isinstance(content, list):
                return [part | {"text": mark(part["text"])} if part.get("text") else part for part in content]
            if not isinstance(content, str) or not (body := content.rstrip()):
                return content
            contents.append(body)
            return body + _MARK + content[len(body) :]

        for message in messages:
            is_wanted = str(message.get("role")).lower() in self.options.roles
            marked.append(message | {"content": mark(message.get("content"))} if is_wanted else message)
        *pieces, rest = self.text(marked).split(_MARK)
        if len("".join(pieces) + rest) != len(text) or len(pieces) != len(contents):
            raise InputError("--roles cannot find the turns in what this chat template writes")
        ends = np.cumsum(list(map(len, pieces)), dtype=int)
        shared = map(_common_end, pieces, contents)
        return [(end - length, end) for end, length in zip(ends.tolist(), shared, strict=True)]


def _common_end(one: str, other: str) -> int:
    if one.endswith(other):
        return len(other)
    return sum(1 for _ in takewhile(bool, map(eq, reversed(one), reversed(other))))
