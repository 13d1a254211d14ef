import sys

import pytest
import torch
from helpers import CPU, make_kernels, needs_cuda, needs_triton

from isotrope.kernels import PortableKernels
from isotrope.training import kernel_trial


class WrongGradient(PortableKernels):
    def decode_backward(self, *given):
        return super().decode_backward(*given).roll(1)


class WrongUpdate(PortableKernels):
    def adam(self, rows, *given):
        super().adam(rows, *given)
        rows *= 1.01


@pytest.mark.parametrize("faulty", [WrongGradient, WrongUpdate])
def test_triton_has_to_match(faulty):
    choice = kernel_trial.trial(faulty(CPU, torch.float32))
    assert choice["name"] == "portable"
    assert "did not match" in choice["reason"]


def test_another_order_of_sums_does_not_fail_the_trial():
    assert kernel_trial.trial(make_kernels("numba"))["name"] == "triton"


@needs_triton
def test_a_child_that_fails_means_portable_and_is_not_asked_again(monkeypatch):
    """Outside its interpreter, Triton cannot launch on a CPU."""
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    choice = kernel_trial.choose_kernels(CPU, torch.float32)
    assert choice["name"] == "portable"
    assert "failed" in choice["reason"]
    assert "isotrope" not in choice["reason"]
    monkeypatch.setattr(sys, "executable", "none")
    assert kernel_trial.choose_kernels(CPU, torch.float32) == choice
    assert "FileNotFound" in kernel_trial.choose_kernels(CPU, torch.bfloat16)["reason"]


@pytest.mark.parametrize("dtype", [pytest.param(torch.bfloat16, marks=needs_cuda)])
def test_triton_matches_on_this_card(dtype):
    choice = kernel_trial.choose_kernels(torch.device("cuda", 0), dtype)
    assert choice["name"] == "triton", choice
