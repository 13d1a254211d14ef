"""Running the rest of a model a few blocks at a time, in no more memory than reading took."""

from collections.abc import Sequence, Sized
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import Any

import torch
from torch import Tensor

from isotrope.activations.hook_points import RESID_POST
from isotrope.activations.hooked_model import HookedModel
from isotrope.activations.hooks import Reached, first_of, replaced_forward, skipping
from isotrope.errors import InputError
from isotrope.text.padding import probe_tokens, token_ids

# A model of which no more than this is missing is loaded whole.
SMALLEST_STAGE_BYTES = 2**28


def needs_stages(hooked: HookedModel) -> bool:
    weights, blocks = hooked.weights, range(hooked.files.depth)
    held = weights.weight_bytes(weights.blocks | set(range(hooked.depth)), weights.has_head)
    return (
        hooked.point.block is not None
        and hooked.files.vocabulary.is_causal
        and weights.weight_bytes(blocks, head=True) - held > SMALLEST_STAGE_BYTES
    )


class Stages:
    """Each block is loaded once, and all passes go through it before it makes room for the next."""

    def __init__(self, hooked: HookedModel) -> None:
        self._hooked, self._weights = hooked, hooked.weights
        self._done = 0  # blocks that the passes have been through
        self._output: Any = None  # of the last of those, as a pattern

    @torch.no_grad()
    def advance(self, passes: Sequence[tuple[Tensor, list[Tensor]]]) -> None:
        """Each is token ids and values at the hook point, which the last block's outputs replace."""
        hooked, weights = self._hooked, self._weights
        probe = probe_tokens(hooked.front())
        probed, first = hooked.layout.targets(hooked.read(probe)), (hooked.point.block or 0) + 1
        size = max(weights.block_bytes(range(first)), SMALLEST_STAGE_BYTES)
        later = weights.in_groups(range(first, hooked.files.depth), size)
        for stop in first, *(group[-1] + 1 for group in later):
            weights.release(kept=range(self._done, stop))
            weights.holding(range(self._done, stop))
            output, hands_on_more = self._run(probe, probed, stop)
            # Then these blocks have to run along with the next ones.
            if hands_on_more:
                continue
            if stop > first or hooked.point.hook != RESID_POST:
                for tokens, values in passes:
                    for i, x in enumerate(values):
                        values[i] = self._in_batches(tokens, x, stop)
            self._done, self._output, probed = stop, output, first_of(output)
        weights.release()

    def logits(self, tokens: Tensor, x: Tensor) -> Tensor:
        """From what `advance` left."""
        model = self._weights.holding((), head=True)
        with self._resumed(x):
            logits = model(input_ids=token_ids(tokens), use_cache=False).logits
        if logits.isnan().any():
            raise InputError(f"{self._hooked.files.name} cannot be run a few blocks at a time")
        return logits

    def _resumed(self, x: Tensor) -> AbstractContextManager[None]:
        blocks = self._weights.model.get_submodule(self._hooked.files.blocks)
        return skipping(blocks, self._done, self._output, x) if self._done else self._hooked.writing(x)

    def _in_batches(self, tokens: Tensor, x: Tensor, stop: int) -> Tensor:
        rows = max(self._hooked.batch_tokens // tokens.shape[1], 1)
        outputs = (self._run(*part, stop)[0] for part in zip(tokens.split(rows), x.split(rows), strict=True))
        return torch.cat([first_of(output).to(x.device) for output in outputs])

    def _run(self, tokens: Tensor, x: Tensor, stop: int) -> tuple[Any, bool]:
        """The output of the block before `stop`, and whether it hands on more, such as shared keys."""
        model, outputs, given = self._weights.model, list[Any](), list[Any]()
        blocks = model.get_submodule(self._hooked.files.blocks)

        def keep(_block: Any, _args: Any, output: Any) -> None:
            outputs.append(output)
            if stop == len(blocks):
                raise Reached

        def reached(*args: Any, **keywords: Any) -> None:
            given.extend([*args, *keywords.values()])
            raise Reached

        with ExitStack() as stack, suppress(Reached):
            stack.enter_context(self._resumed(x))
            stack.enter_context(blocks[stop - 1].register_forward_hook(keep))
            if stop < len(blocks):
                stack.enter_context(replaced_forward(blocks[stop], reached))
            model(input_ids=token_ids(tokens), use_cache=False)
        extras = outputs[0][1:] if isinstance(outputs[0], tuple | list) else ()
        return outputs[0], any(_is_state(each, extras) for each in given)


def _is_state(argument: Any, extras: Sequence[Any]) -> bool:
    """Whether earlier blocks have made it, or may have filled it."""
    if argument is None or isinstance(argument, int | float | str | tuple | Tensor):
        return argument is not None and any(argument is each for each in extras)
    return not isinstance(argument, Sized) or len(argument) > 0
