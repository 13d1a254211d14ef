"""The error that bad input raises."""

import re
from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """Something that the user can put right. The command prints it as one line."""


@contextmanager
def explained(context: str, *kinds: type[Exception]) -> Iterator[None]:
    """Turn a library's errors about the user's input into an `InputError` that names that input."""
    try:
        yield
    except InputError:
        raise
    except kinds as error:
        raise InputError(f"{context}: {cause_of(error)}") from error


def cause_of(error: Exception) -> str:
    """In one line."""
    cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
    # A library's message may quote a request, with its access token or signed query.
    return re.sub(r"hf_\w{20,}|(?<=\?)\S*=\S+|(?<=://)[^/\s]+(?=@)", "***", cause)
