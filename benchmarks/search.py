"""A search for hyperparameters whose best point is never at an edge, with its runs kept on disk."""

import json
from pathlib import Path


def kept(path, run):
    """`run(**point)`, remembered in a file of JSON lines, so that a long search can be resumed."""

    def remembered(**point):
        lines = Path(path).read_text().splitlines() if Path(path).exists() else []
        for line in map(json.loads, lines):
            if line["point"] == point:
                return line["result"]
        result = run(**point)
        with Path(path).open("a") as file:
            file.write(json.dumps({"point": point, "result": result}) + "\n")
        return result

    return remembered


def search(cost, start, factors, limits=None):
    """Moves one value at a time by its factor, until both neighbours along every axis cost more.

    `limits` are the most that a value can be by its meaning.
    """
    best, moved = start, True
    while moved:
        moved = False
        for name, factor in factors.items():
            for step in factor, 1 / factor:
                while (value := type(best[name])(best[name] * step)) <= (limits or {}).get(name, value):
                    if not cost(best | {name: value}) < cost(best):
                        break
                    best, moved = best | {name: value}, True
    return best
