import torch
from helpers import activations, make_trainer

from isotrope.layout import Layout, Span


def test_several_spans_on_each_side_train_with_a_whitener_each():
    """One layer is read and predicted, a second only read, and a third, on another scale, only predicted."""
    x = activations(d=8)
    rows = torch.cat([x, activations(d=6, seed=1), 100 * x.roll(1, 1)], 1)
    first, second, third = Span("a", 0, 8), Span("b", 8, 14), Span("c", 14, 22)
    layout = Layout(reads=(first, second), predicts=(first, third))
    trainer = make_trainer(rows, layout=layout, k=6, loss_whitening=1, tokens=64 * 270)
    for batch in rows.split(64)[:90] * 3:
        trainer.step(trainer.whiten(batch))
    output, target = trainer.folded()(layout.inputs(rows)), layout.targets(rows)
    for part in slice(8), slice(8, None):
        assert (output - target)[:, part].square().sum() < 0.3 * target[:, part].var(0).sum() * len(rows)
