"""Writes the bundled text as conversations, for a `diff` that needs no data set.

A user quotes a passage's first words and asks for the rest, and the assistant gives it.
"""

import argparse
import gzip
import json
import random
from importlib.resources import files
from pathlib import Path

REQUESTS = [
    "Please continue this text:\n\n{}",
    "{}\n\nWhat comes next?",
    'Write a paragraph that follows "{}"',
    "Can you finish this for me? {}",
]
WORDS, QUOTED = 120, 25
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("out", type=Path)
rng, chats = random.Random(0), []
for line in gzip.decompress((files("isotrope") / "sample/text.jsonl.gz").read_bytes()).splitlines():
    words = json.loads(line)["text"].split(" ")
    for start in range(0, len(words) - 2 * QUOTED, WORDS):
        quoted, rest = (
            " ".join(words[start : start + QUOTED]),
            " ".join(words[start + QUOTED : start + WORDS]),
        )
        turns = {"user": rng.choice(REQUESTS).format(quoted), "assistant": rest}
        chats.append({"messages": [{"role": role, "content": text} for role, text in turns.items()]})
parser.parse_args().out.write_text("".join(json.dumps(each) + "\n" for each in chats))
