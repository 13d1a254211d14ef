import os
import shutil
import signal

import pytest
import tiny
import torch
import transformers
from helpers import SMALL, make_trainer, stop_at, weights
from reference import Reference

import isotrope
from isotrope import InputError
from isotrope.activations.from_model import ModelSource
from isotrope.config import SourceOptions
from isotrope.training.end_to_end import EndToEnd


@pytest.mark.parametrize(("loss", "transcode"), [("kl", False), ("ce", False), ("kl", True)])
def test_gradient_matches_autograd_through_the_stock_model(source, loss, transcode):
    opened = ModelSource(SourceOptions(**source, precision="float32", transcode=transcode))
    trainer = make_trainer(opened.held_out(), inputs=32 * transcode, k=4, closing_tokens=64)
    trainer.steps_done = trainer.recipe.steps
    z, downstream = next(EndToEnd(opened.hooked, opened.contexts).steps(trainer, loss))
    ((tokens, _, kept),) = downstream.args[2]
    model, rows = (
        transformers.AutoModelForCausalLM.from_pretrained(source["model"]),
        opened.hooked.read(tokens)[kept],
    )

    def through_the_model(output):
        module, clean = (
            model.get_submodule(opened.hooked.point.module),
            model(tokens).logits.log_softmax(-1).detach(),
        )
        with module.register_forward_hook(lambda _m, _a, x: x.index_put((kept,), output.float())):
            logs = model(tokens).logits.log_softmax(-1)
        kl = (clean.exp() * (clean - logs)).sum(-1)[kept].sum()
        ce = torch.nn.functional.nll_loss(
            logs[:, :-1][kept[:, :-1]], tokens[:, 1:][kept[:, :-1]], ignore_index=0, reduction="sum"
        )
        return (kl if loss == "kl" else ce) * (reference.squared(rows[:, -32:] - output) / kl).detach()

    reference = Reference(trainer, through_the_model)
    expected = reference.backward(rows, 0)[0]
    trainer.prepare()
    trainer.backward_by_hand(z, downstream)
    found = trainer.kernels.backend.materialise(trainer.gradients.encoder, trainer.weights.encoder)
    assert (found - expected).norm() < 2e-3 * expected.norm()


def test_it_lowers_the_divergence_and_resumes_exactly(tmp_path, source, monkeypatch):
    text = shutil.copy(source["data"], tmp_path / "text.jsonl")
    store = isotrope.collect(**source | {"data": text}, tokens="20k", out=tmp_path / "store")
    options = SMALL | {"activations": store, "k": 3, "lr": 0.01}
    variants = [{"out": tmp_path / "plain"}, {"closing_tokens": 12_800, "out": tmp_path / "closed"}]
    plain, closed = isotrope.train_many(variants, **options)
    before, after = isotrope.evaluate(
        [plain, closed], data=text, context=32, tokens="8k", metrics="core", quiet=True
    )
    assert after["kl_div_with_sae"] < 0.97 * before["kl_div_with_sae"]

    stop_at(monkeypatch, 180, lambda _: os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        isotrope.train(**options, closing_tokens=12_800, out=tmp_path / "cut")
    os.rename(text, moved := tmp_path / "moved.jsonl")
    with pytest.raises(InputError, match="give --data"):
        isotrope.train(**options, closing_tokens=12_800, out=tmp_path / "cut")
    resumed = isotrope.train(**options, closing_tokens=12_800, data=moved, out=tmp_path / "cut")
    assert weights(resumed) == weights(closed)


def test_contexts_of_padding_are_skipped(tmp_path, source):
    rows = [{"input_ids": torch.randint(2, 100, (30,)).tolist() + [0] * 70} for _ in range(300)]
    options = (
        source
        | SMALL
        | {"data": tiny.write_rows(tmp_path / "ids.jsonl", rows), "tokens": 640, "batch_size": 32}
    )
    result = isotrope.train(**options, closing_tokens=640, snapshots=960, out=tmp_path / "a")
    assert result.tokens["trained_on"] == 1280
    with pytest.raises(InputError, match="a multiple of 32"):
        isotrope.train(**options | {"batch_size": 48}, closing_tokens=640, out=tmp_path / "b")
