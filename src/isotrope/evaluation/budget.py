"""What scoring will cost in time and disk, known before it starts."""

import itertools
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from isotrope.evaluation.context import EvalContext
from isotrope.evaluation.metrics import of_tokens
from isotrope.evaluation.sae_probes_tasks import LastTokenTask
from isotrope.evaluation.tasks import Task
from isotrope.media.medium import Medium
from isotrope.sae import SAE


class Budget(NamedTuple):
    tokens: int
    unread: int  # those that are not in the cache
    core_bytes: int  # of those
    task_bytes: int
    room: float  # in the cache
    sample: list[np.ndarray]  # a few of the contexts

    @classmethod
    def of(cls, context: EvalContext, tasks: Sequence[Task]) -> "Budget":
        core = context.core_texts if of_tokens(context.config.metrics) else []
        tasks = [task for task in tasks if task.metrics & {*context.config.metrics}]
        texts = [core, *map(context.texts_of, tasks), *(each.prompts for each in context.word_prompts)]
        last_only = itertools.chain(
            [False], (isinstance(each, LastTokenTask) for each in tasks), itertools.repeat(True)
        )
        context.cache.room.measure()
        unread, sizes = zip(*map(context.cache.missing, texts, last_only), strict=True)
        tokens = sum(len(text) for each in texts for text in each)
        return cls(
            tokens,
            sum(unread),
            sizes[0],
            sum(sizes[1:]),
            context.cache.room.available,
            max(texts, key=len)[:64],
        )

    @property
    def fits(self) -> bool:
        return self.core_bytes + self.task_bytes <= self.room


def announcement(context: EvalContext, budget: Budget, sae: SAE, saes: int) -> str:
    """For that many SAEs like this one."""
    config, seconds = context.config, _seconds(context, budget, sae, saes)
    duration = "under a minute" if seconds < 60 else f"about {seconds / 60:,.0f} min"
    added = min(budget.core_bytes + budget.task_bytes * context.keeps_tasks, budget.room)
    text = (
        f"Scoring {budget.tokens:,} tokens will take {duration}, and write {added / 1e9:,.1f} GB "
        f"to {context.cache.room.root}, which holds at most {config.cache_gb:g} GB."
    )
    if budget.fits:
        return text
    needed = (budget.core_bytes + budget.task_bytes) / 1e9
    return f"{text} With room for {needed:,.1f} GB (--cache-gb), a later call would not run the model again."


def _seconds(context: EvalContext, budget: Budget, sae: SAE, saes: int) -> float:
    """From one batch through the model and the SAE. The CE score's part goes by the weights that it runs."""
    hooked, config = context.hooked, context.config
    if not budget.tokens:
        return 0
    vocabulary, length = context.vocabulary, min(context.length, hooked.files.longest)
    shape = max(hooked.batch_tokens // length, 1), length
    if isinstance(vocabulary, Medium):
        # A short recording may cost a whole window, so this takes real ones.
        ids = pad_sequence(list(map(torch.from_numpy, budget.sample[: shape[0]])), True, vocabulary.padding)
    else:
        ids = torch.from_numpy(np.random.default_rng(0).integers(vocabulary.size, size=shape))
    reading = _seconds_per_token(lambda: hooked.read(ids), ids)
    x = hooked.layout.inputs(hooked.read(ids).flatten(0, 1))
    encoding = _seconds_per_token(lambda: sae.encode(x, sparse=True).values, ids)
    seconds = budget.unread * reading + saes * budget.tokens * encoding
    if "core" in config.metrics:
        head = hooked.files.vocabulary.size / (12 * hooked.files.hidden_size) * vocabulary.is_causal
        skipped = 0 if hooked.layout.cross_layer else hooked.depth
        later = (hooked.files.depth - skipped + head) / max(hooked.depth, 1)
        seconds += (1 + saes) * min(config.ce_tokens, sum(map(len, context.core_texts))) * reading * later
    return seconds


def _seconds_per_token(action: Callable[[], Tensor], ids: Tensor) -> float:
    """The better of two, since the first may load or compile."""
    times = []
    for _ in range(2):
        start = time.perf_counter()
        action().sum().item()
        times.append(time.perf_counter() - start)
    return min(times) / ids.numel()
