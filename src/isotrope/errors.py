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
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
        # A library's message may quote a request, with its access token or signed query.
        cause = re.sub(r"hf_\w{20,}|(?<=\?)\S*=\S+|(?<=://)[^/\s]+(?=@)", "***", cause)
        raise InputError(f"{context}: {cause}") from error
