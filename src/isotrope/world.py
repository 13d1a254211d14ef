"""The processes of a job. With one process each exchange is a no-op, so there is one code path."""

import atexit
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any

import torch
from torch import Tensor, distributed

from isotrope.errors import InputError

# A process that dies is noticed at once, but a machine that vanishes only by a timeout.
TENSOR_PATIENCE = timedelta(minutes=20)
# The others wait for a small message while one scores or writes.
MESSAGE_PATIENCE = timedelta(hours=12)
_alone = ContextVar("alone", default=False)


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def share(self, count: int, rank: int | None = None) -> slice:
        rank = self.rank if rank is None else rank
        return slice(count * rank // self.size, count * (rank + 1) // self.size)

    def sum(self, tensor: Tensor) -> Tensor:
        """In place."""
        if self.size > 1:
            distributed.all_reduce(tensor)
        return tensor

    def least(self, tensor: Tensor) -> Tensor:
        """In place."""
        if self.size > 1:
            distributed.all_reduce(tensor, distributed.ReduceOp.MIN)
        return tensor

    def less_the_others(self, total: Tensor, own: Callable[[], Tensor]) -> Tensor:
        """`total` less the other ranks' parts of a sum. Alone, nothing is computed."""
        if self.size == 1:
            return total
        part = own()
        return total + part - self.sum(part.clone())

    def among_largest(self, values: Tensor, k: int) -> Tensor:
        """[tokens, at most k] values, none negative, zeroed unless among the k largest of all ranks."""
        if self.size == 1:
            return values
        own = torch.nn.functional.pad(values, (0, k - values.shape[1]))
        parts = [torch.empty_like(own) for _ in range(self.size)]
        distributed.all_gather(parts, own)
        every = torch.cat(parts, 1)
        # A stable sort breaks ties alike on every rank.
        winners = every.argsort(dim=1, descending=True, stable=True)[:, :k]
        kept = torch.zeros_like(every).scatter_(1, winners, 1.0)
        return values * kept[:, self.rank * k :][:, : values.shape[1]]

    def broadcast(self, tensor: Tensor, source: int) -> Tensor:
        if self.size > 1 and tensor.numel():
            distributed.broadcast(tensor, source)
        return tensor

    def joined(self, rows: Tensor, count: int) -> Tensor:
        """On the leader, all ranks' shares of `count` rows, which are on the CPU."""
        if not self.leads:
            distributed.send(rows.contiguous(), 0)
        if not self.leads or self.size == 1:
            return rows
        whole = rows.new_empty(count, *rows.shape[1:])
        whole[self.share(count)] = rows
        for rank in range(1, self.size):
            distributed.recv(whole[self.share(count, rank)], rank)
        return whole

    def gather[Result](self, value: Result) -> list[Result]:
        """Every rank's value. This never waits for a GPU."""
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value, _messages())
        return values

    def each[Result](self, action: Callable[[], Result]) -> list[Result]:
        """Every rank's result. Bad input on one rank is raised on all, which keeps them in step."""
        if self.size == 1:
            return [action()]
        outcome: Any
        try:
            with alone():
                outcome = action()
        except InputError as error:
            outcome = InputError(str(error))
        outcomes = self.gather(outcome)
        for outcome in outcomes:
            if isinstance(outcome, InputError):
                raise outcome
        return outcomes

    def by_leader[Result](self, action: Callable[[], Result]) -> Result:
        return self.each(lambda: action() if self.leads else None)[0]  # type: ignore[return-value]


@cache
def _messages() -> Any:
    return distributed.new_group(backend="gloo", timeout=MESSAGE_PATIENCE)


def world() -> World:
    """Joins the other processes, if torchrun started any."""
    if _alone.get() or int(os.environ.get("WORLD_SIZE", 1)) == 1 or "RANK" not in os.environ:
        return World()
    if not distributed.is_initialized():
        nccl = torch.cuda.is_available() and distributed.is_nccl_available()
        distributed.init_process_group("cpu:gloo,cuda:nccl" if nccl else "gloo", timeout=TENSOR_PATIENCE)
        atexit.register(lambda: distributed.is_initialized() and distributed.destroy_process_group())
    return World(distributed.get_rank(), distributed.get_world_size())


@contextmanager
def alone() -> Iterator[None]:
    """Within this, a process works as if it were the only one."""
    token = _alone.set(True)
    try:
        yield
    finally:
        _alone.reset(token)
