import sys
import time

import pytest
import torch
from helpers import CPU, make_kernels, needs_cuda, needs_triton

from isotrope.config import SaeOptions
from isotrope.kernels import PortableKernels
from isotrope.layout import Layout
from isotrope.training import kernel_trial
from isotrope.training.presets import make_recipe


def recipe(**options):
    return make_recipe(
        SaeOptions(**{"width": 256, "l0": 2, "batch_size": 64, "tokens": 6400} | options), Layout.of(16)
    )


class Slow(PortableKernels):
    def squared_norm(self, *given):
        time.sleep(0.005)
        return super().squared_norm(*given)


class WrongGradient(PortableKernels):
    def decode_backward(self, *given):
        return super().decode_backward(*given).roll(1)


class WrongUpdate(PortableKernels):
    def adam(self, rows, *given):
        super().adam(rows, *given)
        rows *= 1.01


@pytest.mark.parametrize(
    ("portable", "triton", "name", "reason"),
    [
        (Slow, PortableKernels, "triton", "was faster"),
        (PortableKernels, Slow, "portable", "no faster"),
        (Slow, WrongGradient, "portable", "did not match"),
        (Slow, WrongUpdate, "portable", "did not match"),
    ],
)
def test_triton_has_to_match_and_to_win(portable, triton, name, reason):
    choice = kernel_trial.trial(
        kernel_trial._for_trial(recipe(), 1), portable(CPU, torch.float32), triton(CPU, torch.float32)
    )
    assert choice["name"] == name
    assert reason in choice["reason"]


@pytest.mark.parametrize("arch", ["topk", "matryoshka", "jumprelu"])
def test_another_order_of_sums_does_not_fail_the_trial(arch, monkeypatch):
    monkeypatch.setattr(kernel_trial, "TIMED_STEPS", 1)
    shape = kernel_trial._for_trial(recipe(arch=arch, width=1024, l0=8), 2)
    assert "gaps" in kernel_trial.trial(shape, PortableKernels(CPU, torch.float32), make_kernels("numba"))


@needs_triton
def test_a_child_that_fails_means_portable_and_is_not_asked_again(monkeypatch):
    """Outside its interpreter, Triton cannot launch on a CPU."""
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    choice = kernel_trial.choose_kernels(recipe(), CPU, torch.float32, 1)
    assert choice["name"] == "portable"
    assert "failed" in choice["reason"]
    assert "isotrope" not in choice["reason"]
    monkeypatch.setattr(sys, "executable", "none")
    assert kernel_trial.choose_kernels(recipe(lr=0.1), CPU, torch.float32, 1) == choice
    assert "FileNotFound" in kernel_trial.choose_kernels(recipe(width=512), CPU, torch.float32, 1)["reason"]


@pytest.mark.parametrize("width", [pytest.param(16_384, marks=needs_cuda)])
def test_triton_matches_on_this_card(width):
    shape = make_recipe(SaeOptions(width=width, k=80, batch_size=2048), Layout.of(768))
    choice = kernel_trial.choose_kernels(shape, torch.device("cuda", 0), torch.bfloat16, 1)
    assert "triton_seconds" in choice, choice
