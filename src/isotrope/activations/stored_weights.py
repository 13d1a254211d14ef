"""Weights that stay in their checkpoint's type, while the model that uses them computes in float32."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from isotrope.errors import InputError
from isotrope.kernels.matmul import linear, packed

aten = torch.ops.aten
# Weights are converted this many at a time, so that no whole copy of a large matrix is made.
CONVERTED_ON_CPU, CONVERTED_ON_GPU = 2**22, 2**26


@dataclass
class MatmulMode:
    """How the products with one weight run."""

    dtype: torch.dtype = torch.float32
    tf32: bool = False

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Only around a weight's products: in TF32, rotary angles of late positions would be far off."""
        matmul = torch.backends.cuda.matmul
        before = matmul.fp32_precision
        if self.tf32:
            matmul.fp32_precision = "tf32"
        try:
            yield
        finally:
            if self.tf32:
                matmul.fp32_precision = before

    def linear(self, x: Tensor, weight: Tensor) -> Tensor:
        """x @ weight.T in float32."""
        at_once = CONVERTED_ON_CPU if x.is_cpu else CONVERTED_ON_GPU
        rows = len(weight) if weight.dtype == self.dtype else max(at_once // weight.shape[1], 1)
        convert = Tensor.to if self.dtype.is_floating_point else packed
        x = x.to(self.dtype) if self.dtype.is_floating_point else x
        with self.applied():
            if rows >= len(weight):
                return linear(x, convert(weight, self.dtype)).float()
            out = x.new_empty(*x.shape[:-1], len(weight), dtype=torch.float32)
            for part, columns in zip(weight.split(rows), out.split(rows, -1), strict=True):
                columns.copy_(linear(x, convert(part, self.dtype)))
        return out

    def grouped(self, x: Tensor, experts: Tensor, ends: Tensor) -> Tensor:
        """Each run of rows, up to its entry in `ends`, times its expert's [inputs, outputs] matrix."""
        if x.is_cuda and experts.dtype == self.dtype == torch.bfloat16:
            return torch._grouped_mm(x.to(self.dtype), experts, ends).float()
        out, start = x.new_zeros(len(x), experts.shape[2]), 0
        for expert, end in zip(experts, ends.tolist(), strict=True):
            if end > start:
                out[start:end] = self.linear(x[start:end], expert.T)
            start = end
        return out


class StoredWeight(Tensor):
    """A float32 tensor to all who use it. Lookups and products convert only the part that they need.

    So any model's own code works on it, that of embeddings and of experts included, and so does autograd.
    """

    stored: Tensor
    matmul_mode: MatmulMode
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, stored: Tensor, mode: MatmulMode) -> Self:
        weight = Tensor._make_wrapper_subclass(
            cls,
            stored.shape,
            stored.stride(),
            stored.storage_offset(),
            dtype=torch.float32,
            device=stored.device,
        )
        weight.stored, weight.matmul_mode = stored, mode
        return weight

    def __repr__(self) -> str:  # type: ignore[override]
        return f"StoredWeight({self.stored})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, _types: Any, args: Any = (), keywords: Any = None) -> Any:  # type: ignore[override]
        keywords = keywords or {}
        match args:
            case [StoredWeight() as weight, *rest] if func.is_view:
                views = func(weight.stored, *rest, **keywords)
                with torch.inference_mode(weight.is_inference()):
                    return tree_map_only(Tensor, lambda view: cls(view, weight.matmul_mode), views)
            case [StoredWeight(), *_] if func._schema.is_mutable:
                raise InputError("this model changes its weights as it runs, which isotrope cannot follow")
            case [StoredWeight() as weight, *rest] if func in (aten.embedding.default, aten.index.Tensor):
                return func(weight.stored, *rest, **keywords).float()
            case [x, StoredWeight() as weight] if func is aten.mm.default and type(x) is Tensor:
                return weight.matmul_mode.linear(x, weight.stored.T)
            case [x, StoredWeight() as weight] if func is aten.bmm.default and type(x) is Tensor:
                return torch.stack(
                    [weight.matmul_mode.linear(*each) for each in zip(x, weight.stored.mT, strict=True)]
                )
            case [x, StoredWeight() as weight, ends] if func is aten._grouped_mm.default and x.ndim == 2:
                return weight.matmul_mode.grouped(x, weight.stored, ends)
        args, keywords = tree_map_only(cls, lambda weight: weight.stored.float(), (args, keywords))
        return func(*args, **keywords)
