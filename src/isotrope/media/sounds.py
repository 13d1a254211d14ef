"""Recordings, for models that give one vector for each frame of sound."""

import itertools
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import soxr
import torch
from torch import Tensor

from isotrope.errors import InputError
from isotrope.media.item import SOUNDS, Item, Samples, item_of
from isotrope.media.medium import Medium

# For models that take a recording of any length.
DEFAULT_SECONDS, MOST_SECONDS = 10, 120
MOST_CHANNELS = 8


def _given(item: Item) -> Samples:
    if not isinstance(item.source, Samples):
        raise InputError(f"{item.name} has no sample rate; give a path, or the pair (samples, rate)")
    values, rate = item.source
    if values.dtype.kind != "f" or values.ndim not in (1, 2) or rate <= 0:
        raise InputError(f"{item.name} should be floats, as [time] or [time, channels], with a rate above 0")
    values = values[:, None] if values.ndim == 1 else values
    return Samples(values.T if len(values) <= MOST_CHANNELS < values.shape[1] else values, rate)


def _is_file(item: Item) -> bool:
    return not isinstance(item.source, Samples | np.ndarray)


def decoded(item: Item, start: int, count: int, rate: int) -> np.ndarray:
    """Up to `count` samples in mono, from the `start`th on. Both are at that rate."""
    if _is_file(item):
        with soundfile.SoundFile(item.file()) as file:
            own_rate = file.samplerate
            file.seek(start * own_rate // rate)
            values = file.read(-(-count * own_rate // rate), "float32", always_2d=True)
    else:
        values, own_rate = _given(item)
        values = values[start * own_rate // rate :][: -(-count * own_rate // rate)]
    if not len(values):
        raise ValueError("it holds no sound, or ends early")
    mono = values.mean(1, dtype=np.float32)
    return (mono if own_rate == rate else soxr.resample(mono, own_rate, rate))[:count]


class Sounds(Medium):
    reads = SOUNDS

    def __init__(self, processor: Any, encoder: Any) -> None:
        super().__init__(processor)
        self.rate, self.input_name, config = processor.sampling_rate, encoder.main_input_name, encoder.config
        self._is_padded = hasattr(processor, "n_samples") and hasattr(config, "max_source_positions")
        if self._is_padded:
            self.longest = self.default_context = config.max_source_positions
            self.stride = self._reach = processor.n_samples // self.longest
        elif self.input_name == "input_values" and hasattr(config, "inputs_to_logits_ratio"):
            # The samples from one frame to the next, and those that a frame reads.
            self.stride, frames = config.inputs_to_logits_ratio, encoder._get_feat_extract_output_lengths
            self._reach = next(count for count in itertools.count(1) if frames(count) > 0)
            self.default_context = DEFAULT_SECONDS * self.rate // self.stride
            self.longest = MOST_SECONDS * self.rate // self.stride
        else:
            raise InputError("isotrope reads sound models of Whisper's kind or of wav2vec 2.0's")

    def measured(self, item: Item) -> Item:
        if _is_file(item):
            try:
                header = soundfile.info(item.file())
            except (soundfile.SoundFileError, OSError, TypeError):
                return item  # Decoding will name the cause.
            count, rate = header.frames, header.samplerate
        else:
            count, rate = len((given := _given(item)).values), given.rate
        # A file that was cut short may claim the largest length there is.
        frames = -(-count * self.rate // (rate * self.stride)) if count < 2**40 else 1
        return replace(item, length=max(frames, 1))

    def _counted(self, item: Item) -> np.ndarray:
        return np.ones(len(item), bool)

    def _positions(self, item: Item) -> int:
        return self.longest if self._is_padded else len(item)

    def samples(self, item: Item) -> np.ndarray:
        count = (len(item) - 1) * self.stride + self._reach
        values = decoded(item, item.start * self.stride, count, self.rate)
        # The silence that fills a last frame must not stand in for the rest of a file that was cut short.
        if count - len(values) > self._reach + self.rate // 10 and item.content != self._probe.content:
            raise ValueError("it ends early")
        return np.pad(values, (0, count - len(values)))

    def save(self, item: Item, path: Path) -> None:
        soundfile.write(path, self.samples(item).clip(-1, 1), self.rate)

    def _processed(self, item: Item) -> Tensor:
        inputs = self.processor(self.samples(item), sampling_rate=self.rate, return_tensors="pt")
        return torch.as_tensor(inputs[self.input_name][0]).float()

    def _noise(self) -> Item:
        return item_of((np.random.default_rng(0).normal(0, 0.1, self.rate // 4), self.rate), "noise")

    def label(self, position: int) -> str:
        return f"{position * self.stride / self.rate:.2f} s"
