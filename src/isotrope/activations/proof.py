"""Proving hook points by one small forward pass. Families differ in where they norm, scale and add."""

import itertools
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from isotrope.activations import hook_points as names
from isotrope.activations.encoders import probe_inputs, run
from isotrope.activations.hook_points import HookPoint
from isotrope.activations.hooks import Reached, first_of, module_input, normalised, unhooked
from isotrope.activations.model_parts import blocks_path, is_within
from isotrope.errors import InputError


class Call(NamedTuple):
    path: str
    module: nn.Module
    began: int  # in the order of all beginnings and ends
    ended: int
    input: Tensor | None  # [tokens, size], if it is one vector per token
    output: Tensor | None

    @property
    def has_matrix(self) -> bool:
        return any(each.ndim > 1 for each in self.module.parameters())


def proven(model: Any, point: HookPoint) -> HookPoint:
    """With its module and its SAELens name. The model must hold the point's block."""
    if (
        point.block is None
        or point.hook == names.RESID_POST
        or (point.hook == names.RESID_PRE and not point.block)
    ):
        return point
    if point.hook == names.RESID_PRE:
        before = BlockTrace(model, point.block - 1)
        return names.locate(model, point.block - 1) if before.feeds_next_block else point
    trace = BlockTrace(model, point.block)
    return trace.named(point) if point.module else trace.point(point.hook or "")


class BlockTrace:
    """What went into and came out of each module of one block."""

    def __init__(self, model: Any, block: int) -> None:
        self.block, self._model, self._blocks = block, model, blocks_path(model)
        self._shape, self._clock = torch.Size(), itertools.count()  # rows and positions
        self._begun: dict[str, tuple[int, Tensor | None]] = {}
        self._next_input: Tensor | None = None
        self._calls: list[Call] = []
        self._run(path := f"{self._blocks}.{block}")
        if not self._calls or (whole := self._calls.pop()).path != path:
            raise InputError(f"the model never runs module '{path}'")
        self._whole, paths = whole, [call.path for call in self._calls]
        # A module that runs twice, such as a shared dropout, marks no one place.
        self._calls = [call for call in self._calls if paths.count(call.path) == 1]

    @torch.no_grad()
    def _run(self, path: str) -> None:
        blocks = self._model.get_submodule(self._blocks)
        with unhooked(self._model), ExitStack() as stack, suppress(Reached):
            for name, module in blocks[self.block].named_modules(prefix=path):
                stack.enter_context(
                    module.register_forward_pre_hook(partial(self._begin, name), with_kwargs=True)
                )
                stack.enter_context(module.register_forward_hook(partial(self._end, name)))
            if self.block + 1 < len(blocks):
                stack.enter_context(
                    blocks[self.block + 1].register_forward_pre_hook(self._stop, with_kwargs=True)
                )
            else:
                stack.enter_context(
                    blocks[self.block].register_forward_hook(lambda *_: self._stop(None, (), {}))
                )
            run(self._model, probe_inputs(self._model))

    def _rows(self, x: Any) -> Tensor | None:
        """A copy, since some blocks add in place."""
        per_token = isinstance(x, Tensor) and x.shape[:-1] in (self._shape, (self._shape.numel(),))
        return x.flatten(0, -2).to("cpu", copy=True) if per_token and x.is_floating_point() else None

    def _begin(self, path: str, _module: Any, args: Any, keywords: Any) -> None:
        x = module_input(args, keywords)
        # The block itself begins first.
        self._shape = self._shape or getattr(x, "shape", torch.Size())[:2]
        self._begun[path] = next(self._clock), self._rows(x)

    def _end(self, path: str, module: nn.Module, _args: Any, output: Any) -> None:
        began, x = self._begun[path]
        self._calls.append(Call(path, module, began, next(self._clock), x, self._rows(first_of(output))))

    def _stop(self, _module: Any, args: Any, keywords: Any) -> None:
        self._next_input = self._rows(module_input(args, keywords))
        raise Reached

    @property
    def feeds_next_block(self) -> bool:
        return _same(self._whole.output, self._next_input)

    def point(self, hook: str) -> HookPoint:
        if hook not in self._points:
            reason = {
                names.RESID_MID: "its attention and its MLP run side by side",
                names.HOOK_Z: "its attention ends in no projection",
            }.get(hook, "no one module reads it")
            if not self._points:
                reason = "no attention and MLP outputs add up to what the block changes"
            raise InputError(
                f"{type(self._model).__name__} has no blocks.{self.block}.{hook}: {reason}; "
                f"give --layer the name of a module, such as '{self._outermost(self._calls)[-1].path}'"
            )
        return self._points[hook][0]

    def named(self, point: HookPoint) -> HookPoint:
        """A module's input or output, with the SAELens name of the same value if there is one."""
        call = next((call for call in self._calls if call.path == point.module), None)
        value = call and (call.input if point.at_input else call.output)
        # Where one norm feeds both branches, only the module tells their inputs apart.
        same = [each for each, its in self._points.values() if _same(value, its)]
        same = [each for each in same if each.module == point.module] or same
        hook = same[0].hook if len(same) == 1 else None
        return replace(point, hook=hook, producer=self._producer(call) if call and point.at_input else None)

    def _producer(self, call: Call) -> str | None:
        earlier = (each for each in self._calls if each.ended < call.began and _same(each.output, call.input))
        return next((each.path for each in earlier), None)

    @cached_property
    def _points(self) -> dict[str, tuple[HookPoint, Tensor | None]]:
        """By SAELens's name, each with its value."""
        if not (branches := self._branches()) or (stream := self._whole.input) is None:
            return {}
        attention, mlp, scale = branches
        points: dict[str, tuple[HookPoint, Tensor | None]] = {}
        for hook, call in (names.ATTN_OUT, attention), (names.MLP_OUT, mlp):
            points[hook] = (
                HookPoint(call.path, self.block, hook=hook, scale=scale),
                call.output if scale == 1 else None,
            )

        earlier = [call for call in self._calls if call.began < attention.ended and call.has_matrix]
        later = [call for call in self._calls if call.began > attention.ended]
        projections = [
            call for call in earlier if _alike(call.output, stream) and call.ended <= attention.ended
        ]
        innermost = [each for each in projections if not any(call.has_matrix for call in self._within(each))]
        readers = {
            names.ATTN_IN: self._only_reader([call for call in earlier if call.input is not None]),
            names.HOOK_Z: innermost[-1] if innermost else None,
            names.MLP_IN: self._only_reader([call for call in later if call.has_matrix]),
        }
        for hook, reader in readers.items():
            if reader and reader.input is not None:
                point = HookPoint(reader.path, self.block, True, hook, producer=self._producer(reader))
                points[hook] = point, reader.input

        if names.MLP_IN in points and (unscaled := self._before_the_gain(points[names.MLP_IN][0].producer)):
            points[names.NORMALISED] = unscaled, None

        middle = stream.float() + scale * attention.output.float()  # type: ignore[union-attr]
        inputs = [call.input for call in later if call.input is not None and _alike(call.input, stream)]
        if any(self._gap(x, middle) <= min(1, self._gap(x, stream) / 2) for x in inputs):
            point = replace(points[names.ATTN_OUT][0], hook=names.RESID_MID, with_stream=True)
            points[names.RESID_MID] = point, None
        return points

    def _before_the_gain(self, path: str | None) -> HookPoint | None:
        """If that module's output is, in each dimension, a straight line in its normalised input."""
        call = next((call for call in self._calls if call.path == path), None)
        if call is None or call.input is None or call.output is None or call.has_matrix:
            return None
        epsilon = getattr(call.module, "eps", None) or getattr(call.module, "variance_epsilon", 1e-5)
        output, fits = call.output.float(), {}
        for centres in False, True:
            x = normalised(call.input, centres, epsilon)
            x -= x.mean(0)
            fitted = x * (x * output).sum(0) / x.square().sum(0) + output.mean(0)
            fits[centres, epsilon] = self._gap(fitted, output)
        norm = min(fits, key=fits.__getitem__)
        return HookPoint(path, self.block, True, names.NORMALISED, norm=norm) if fits[norm] <= 1 else None

    def _branches(self) -> tuple[Call, Call, float] | None:
        """Two modules, one after the other, whose outputs times a factor add up to the block's change."""
        before, after = self._whole.input, self._whole.output
        if before is None or after is None or not _alike(before, after):
            return None
        # Of modules with the same output, the outermost comes first, and so wins.
        calls = sorted(self._calls, key=lambda call: call.path.count("."))
        outputs = [
            (call, call.output.float())
            for call in calls
            if call.output is not None and _alike(call.output, before)
        ]
        settings = vars(self._whole.module) | vars(self._model.config.get_text_config())
        scales = [
            1.0,
            *sorted({each for each in settings.values() if isinstance(each, float) and each > 0.01}),
        ]
        trials = [
            (self._gap(before.float() + scale * (a + b), after), first, second, scale)
            for scale in scales
            for (first, a), (second, b) in itertools.permutations(outputs, 2)
            if first.ended < second.began
        ]
        best = min(trials, key=lambda trial: trial[0], default=None)
        return best[1:] if best and best[0] <= 1 else None

    def _gap(self, x: Tensor, y: Tensor) -> float:
        """For the median token, in units of what rounding can explain."""
        types = {
            call.output.dtype for call in self._calls if call.output is not None and _alike(call.output, y)
        }
        rounding = max(1e-5, *(torch.finfo(each).eps for each in (y.dtype, *types)))
        return float(((x.float() - y.float()).norm(dim=1) / y.float().norm(dim=1)).median()) / rounding

    def _within(self, outer: Call) -> list[Call]:
        return [call for call in self._calls if call is not outer and is_within(call.path, outer.path)]

    def _outermost(self, calls: list[Call]) -> list[Call]:
        return [
            call
            for call in calls
            if not any(each is not call and is_within(call.path, each.path) for each in calls)
        ]

    def _only_reader(self, calls: list[Call]) -> Call | None:
        """The first of a branch's modules, unless another reads the same, which a change would then miss."""
        first, *others = self._outermost(calls) or [None]  # type: ignore[list-item]
        return None if first is None or any(_same(each.input, first.input) for each in others) else first


def _alike(x: Tensor | None, y: Tensor) -> bool:
    return x is not None and x.shape == y.shape


def _same(x: Tensor | None, y: Tensor | None) -> bool:
    return x is not None and y is not None and torch.equal(x, y)
