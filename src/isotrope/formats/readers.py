"""Which format a file of weights is in, by its name, and which files belong to it."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from isotrope.errors import InputError
from isotrope.formats import (
    circuit_tracer,
    dictionary_learning,
    gemma_scope,
    llama_scope,
    saelens,
    single_files,
    sparsify,
)
from isotrope.formats.releases import Listing
from isotrope.sae import SAE


class Reader(NamedTuple):
    pattern: str  # of the name of the file of weights
    read: Callable[[Path, Listing], SAE]
    # Other files that it reads if they exist. {} is the name of the weights without its suffix.
    others: tuple[str, ...] = ()

    def companions(self, weights: PurePosixPath) -> list[PurePosixPath]:
        ups = {name.format(weights.stem): name.count("../") for name in self.others}
        return [
            weights.parents[up] / name.replace("../", "")
            for name, up in ups.items()
            if up < len(weights.parents)
        ]


def _saelens_or_llama_scope(weights: Path, listing: Listing) -> SAE:
    is_theirs = not weights.with_name("cfg.json").exists() and weights.with_name("config.json").exists()
    return llama_scope.read_distilled(weights, listing) if is_theirs else saelens.read(weights, listing)


READERS = [
    Reader(
        r"sae_weights\.safetensors", _saelens_or_llama_scope, ("cfg.json", saelens.WHITENER, "config.json")
    ),
    Reader(
        r"sae\.safetensors",
        sparsify.read,
        ("cfg.json", sparsify.METADATA, "../config.json", "../../config.json"),
    ),
    Reader(r"ae\.pt", dictionary_learning.read, ("config.json",)),
    Reader(r"params\.npz", gemma_scope.read_first),
    Reader(r"params\.safetensors", gemma_scope.read_second, ("config.json",)),
    Reader(r"final\.safetensors", llama_scope.read, ("../hyperparams.json",)),
    Reader(r"layer\d+\.sae\.pt", single_files.read_qwen_scope),
    Reader(r"layer_\d+\.safetensors", circuit_tracer.read_layer, (circuit_tracer.CONFIG,)),
    Reader(r"config\.yaml", circuit_tracer.read, circuit_tracer.FILES),
    Reader(r".+-SAE-l\d+\.pth?", single_files.read_linear_layers),
    Reader(r"gpt2-small_L\d+_Hcat_z_.+\.pt", single_files.read_gpt2_heads, ("{}_cfg.json",)),
]


def reader_of(name: str) -> Reader | None:
    return next((reader for reader in READERS if re.fullmatch(reader.pattern, name)), None)


def only_weights(files: Iterable[str], source: object) -> str:
    """Among a folder's files. Those of the folder itself come before those further down."""
    names = set(files)
    if circuit_tracer.CONFIG in names and names & {*circuit_tracer.SECOND_LAYER}:
        return circuit_tracer.CONFIG
    found = sorted(
        file
        for file in names
        if reader_of(name := PurePosixPath(file).name) and name != circuit_tracer.CONFIG
    )
    if not found:
        raise InputError(f"{source} holds no SAE in a format that isotrope knows")
    if len(found := [file for file in found if "/" not in file] or found) > 1:
        examples = ", ".join(file.rpartition("/")[0] or file for file in found[:3])
        raise InputError(f"{source} holds {len(found)} SAEs; name one of them, such as {examples}")
    return found[0]


def local_weights(path: Path) -> Path:
    if path.is_file():
        return path if reader_of(path.name) else path.parent / only_weights([], path)
    # A folder may hold one SAE in several formats.
    for name in saelens.WEIGHTS, sparsify.WEIGHTS, dictionary_learning.WEIGHTS:
        if (path / name).exists():
            return path / name
    if (path / "run.json").exists():
        raise InputError(f"{path} is unfinished; run the same train command again to finish it")
    return path / only_weights((file.relative_to(path).as_posix() for file in path.rglob("*")), path)
