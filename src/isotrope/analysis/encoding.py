"""`isotrope.encode`: from texts to each token's latents."""

import itertools
import pickle
import tempfile
from collections.abc import Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

import numpy as np
from scipy import sparse

from isotrope.analysis.display import SHOWN_ROWS, Shown, shaded
from isotrope.analysis.opening import Loaded, name_of, open_with_model
from isotrope.analysis.passages import Passages, from_texts
from isotrope.analysis.spelling import Speller, speller_for
from isotrope.commands.given import Given
from isotrope.config import EncodeConfig
from isotrope.errors import InputError, explained
from isotrope.paths import cache_folder
from isotrope.progress import Progress
from isotrope.sae import SAE

# Past this, results wait in a temporary file.
MEMORY_BYTES = 2**28
POOLINGS = "max", "mean", "last"


@dataclass(repr=False)
class EncodedText(Shown):
    ids: np.ndarray  # [tokens], with BOS
    tokens: list[str]
    kept: np.ndarray  # [tokens] False for excluded ones, whose latents are all 0
    latents: sparse.csr_array  # [tokens, width]

    def top(self, count: int = 5) -> list[list[tuple[int, float]]]:
        """For each token, its strongest latents and their values."""
        rows = (slice(*ends) for ends in itertools.pairwise(self.latents.indptr))
        pairs = (
            zip(self.latents.indices[row].tolist(), self.latents.data[row].tolist(), strict=True)
            for row in rows
        )
        return [sorted(each, key=lambda pair: -pair[1])[:count] for each in pairs]

    def _parts(self) -> Iterable[Any]:
        cells = ("  ".join(f"{latent}: {value:.3g}" for latent, value in pairs) for pairs in self.top())
        rows = [
            [i, token, cell if kept else "excluded"]
            for i, (token, kept, cell) in enumerate(zip(self.tokens, self.kept, cells, strict=True))
        ]
        yield [["Position", "Token", "Strongest latents"], *rows[: 10 * SHOWN_ROWS]]
        if len(rows) > 10 * SHOWN_ROWS:
            yield f"… of {len(rows):,} tokens"


class _Block(NamedTuple):
    """Whole texts, one after another."""

    starts: np.ndarray  # [texts + 1]
    ids: np.ndarray
    kept: np.ndarray
    latents: sparse.csr_array

    def pooled(self, how: str) -> sparse.csr_array:
        texts = len(self.starts) - 1
        owners = np.repeat(np.arange(texts), np.diff(self.starts))
        if how == "max":
            entries = self.latents.tocoo()
            keys, places = np.unique(
                owners[entries.row] * entries.shape[1] + entries.col, return_inverse=True
            )
            np.maximum.at(largest := np.zeros(len(keys), np.float32), places, entries.data)
            return sparse.csr_array((largest, np.divmod(keys, entries.shape[1])), (texts, entries.shape[1]))
        tokens = np.flatnonzero(self.kept)
        if how == "last":
            tokens = tokens[np.diff(owners[tokens], append=texts) > 0]
        shares = 1 / np.bincount(owners[tokens], minlength=texts)[owners[tokens]].astype(np.float32)
        return sparse.csr_array((shares, (owners[tokens], tokens)), (texts, len(owners))) @ self.latents


class Encoding(Shown, Sequence[EncodedText]):
    """One `EncodedText` for each text, in the order given."""

    def __init__(self, blocks: Iterable[_Block], width: int, speller: Speller) -> None:
        self.width, self._speller, self._firsts, self.token_count = width, speller, [0], 0
        self._blocks: list[_Block | int] = []  # or its place in the file
        self._file: IO[bytes] | None = None
        self._last: tuple[int, _Block] | None = None
        size = 0
        for block in blocks:
            self._firsts.append(self._firsts[-1] + len(block.starts) - 1)
            self.token_count += len(block.ids)
            size += 8 * block.latents.nnz + 9 * len(block.ids)
            self._blocks.append(block if size <= MEMORY_BYTES else self._set_aside(block))

    def _set_aside(self, block: _Block) -> int:
        with explained(f"cannot keep the latents in {cache_folder()}; pass stream=True", OSError):
            if self._file is None:
                cache_folder().mkdir(parents=True, exist_ok=True)
                # It has no name, and goes with this object.
                self._file = tempfile.TemporaryFile(dir=cache_folder())  # noqa: SIM115
            place = self._file.tell()
            pickle.dump(block, self._file, pickle.HIGHEST_PROTOCOL)
        return place

    def _block(self, number: int) -> _Block:
        if not isinstance(place := self._blocks[number], int):
            return place
        if self._file and (self._last is None or self._last[0] != number):
            self._file.seek(place)
            self._last = number, pickle.load(self._file)
        assert self._last is not None
        return self._last[1]

    def __len__(self) -> int:
        return self._firsts[-1]

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index := range(len(self))[index], range):
            return [self[each] for each in index]
        block = self._block(number := int(np.searchsorted(self._firsts, index, "right")) - 1)
        own = slice(*block.starts[index - self._firsts[number] :][:2])
        return EncodedText(
            block.ids[own], self._speller.tokens(block.ids[own].tolist()), block.kept[own], block.latents[own]
        )

    def pooled(self, how: str = "mean") -> sparse.csr_array:
        """[texts, width]: the "max" or "mean" over the tokens that count, or the "last" of them."""
        if how not in POOLINGS:
            raise InputError(f"pooled takes {', '.join(map(repr, POOLINGS))}, not {how!r}")
        parts = [self._block(number).pooled(how) for number in range(len(self._blocks))]
        return sparse.vstack([sparse.csr_array((0, self.width), dtype=np.float32), *parts], format="csr")

    def _parts(self) -> Iterable[Any]:
        if len(self) == 1:
            yield from self[0]._parts()
            return
        yield f"{len(self):,} texts, {self.token_count:,} tokens, {self.width:,} latents"
        rows = []
        for number, text in enumerate(self[: SHOWN_ROWS // 2]):
            latent = int(text.latents.max(0).argmax())
            values = text.latents[:, [latent]].toarray()[:, 0]
            first = max(int(values.argmax()) - 24, 0)
            rows.append(
                [number, latent, shaded(text.tokens[first:][:48], values[first:][:48].tolist(), values.max())]
            )
        yield [["Text", "Strongest latent", "Where it fires"], *rows]


def _blocks(sae: SAE, all_passages: Iterator[Passages]) -> Iterator[_Block]:
    """A long text may go on in the next passages, so the last one of each waits for those."""
    waiting: list[tuple[np.ndarray, np.ndarray, np.ndarray, sparse.csr_array]] = []

    def block() -> _Block:
        texts, ids, kept = (np.concatenate([part[i] for part in waiting]) for i in range(3))
        starts = np.append(np.flatnonzero(np.diff(texts, prepend=-1)), len(texts))
        return _Block(starts, ids, kept, sparse.vstack([part[3] for part in waiting], format="csr"))

    for passages in all_passages:
        tokens, _, texts, places = (each.numpy() for each in passages.origins)
        code, counts = passages.code(sae), np.zeros(len(tokens) + 1, np.int32)
        counts[places + 1] = code.offsets.diff().cpu().numpy()
        entries = code.values.cpu().numpy(), code.latents.cpu().numpy(), counts.cumsum(dtype=np.int32)
        whole = (
            texts,
            tokens.astype(np.int32 if tokens.max() < 2**31 else np.int64),
            np.isin(np.arange(len(tokens)), places),
            sparse.csr_array(entries, (len(tokens), sae.width)),
        )
        last = int(np.searchsorted(texts, texts[-1]))
        if last or (waiting and waiting[-1][0][-1] != texts[0]):
            waiting.append(tuple(each[:last] for each in whole))  # type: ignore[arg-type]
            yield block()
            waiting.clear()
        waiting.append(tuple(each[last:] for each in whole))  # type: ignore[arg-type]
    if waiting:
        yield block()


def encode(sae: Given, texts: Any, config: EncodeConfig | None = None, /, **options: Any) -> Any:
    """Each token's latents, as an `Encoding`; with `stream`, an iterator of them for a few texts each.

    `texts` is a text, or any iterable of texts, conversations or rows of ids; for a model of images or
    sounds, one or many of those. `model` may be a loaded one.
    """
    loaded = Loaded.taken_from(options)
    config = EncodeConfig.of(config, options)
    (sae,), hooked = open_with_model([(name_of(sae), sae)], config, loaded)
    speller = speller_for(hooked.files.vocabulary)
    blocks = _blocks(sae, from_texts(hooked, texts, config.context))
    if config.stream:
        return (Encoding([block], sae.width, speller) for block in blocks)
    return Encoding(_with_progress(blocks, texts, config.quiet), sae.width, speller)


def _with_progress(blocks: Iterator[_Block], texts: Any, quiet: bool) -> Iterator[_Block]:
    total, done = len(texts) if isinstance(texts, Sized) and not isinstance(texts, str) else 0, 0
    if total < 1000:
        yield from blocks
        return
    with Progress("encode", total, quiet, unit="texts") as progress:
        for block in blocks:
            progress.show(done := done + len(block.starts) - 1)
            yield block
