"""sae-probes's and sae-bench's own functions, on activations that they are given."""

import time
from types import SimpleNamespace

import numpy as np
import torch
from harness import serve


class Sae:
    """TopK, with unit decoder rows."""

    device, dtype = torch.device("cpu"), torch.float32

    def __init__(self, W_enc, b_enc, W_dec, b_dec, k):
        self.W_enc, self.b_enc, self.b_dec, self.k, self.norms = W_enc, b_enc, b_dec, k, W_dec.norm(dim=1)
        self.W_dec, self.cfg = W_dec / self.norms[:, None], SimpleNamespace(d_sae=len(W_dec))

    def encode(self, x):
        values, latents = (pre := (x - self.b_dec) @ self.W_enc + self.b_enc).topk(self.k)
        return torch.zeros_like(pre).scatter_(1, latents, values.relu()) * self.norms


def sae_probes(sae, tasks):
    from sae_probes.run_sae_evals import get_sorted_indices, mean_act_normalization
    from sae_probes.utils_data import get_train_test_indices, get_yvals
    from sae_probes.utils_training import find_best_reg

    figures, seconds = {}, 0
    for name, (x, labels, training) in tasks.items():
        y = get_yvals(name)[:5000]
        rows = get_train_test_indices(y, training, len(y) - training - 1)
        assert np.array_equal(y[np.concatenate(rows)], labels), f"{name} is split otherwise"
        began, latents, y = time.perf_counter(), torch.cat(list(map(sae.encode, x.split(512)))), labels.long()
        order = get_sorted_indices(latents[:training], y[:training], mean_act_normalization)
        for k in 1, 2, 5:
            own = latents[:, order[:k]]
            found = find_best_reg(
                own[:training], y[:training], own[training:], y[training:], penalty="l1", seed=42
            )
            for key, value in ("accuracy", "test_acc"), ("auc", "test_auc"), ("f1", "test_f1"):
                figures.setdefault(f"sae_probes_top_{k}_test_{key}", []).append(getattr(found.metrics, value))
        seconds += time.perf_counter() - began
    return figures, seconds


def absorption(sae, x, letters):
    from sae_bench.evals.absorption import k_sparse_probing as sparse
    from sae_bench.evals.absorption.feature_absorption_calculator import FeatureAbsorptionCalculator
    from sae_bench.evals.absorption.probing import train_multi_probe

    class Calculator(FeatureAbsorptionCalculator):
        """A prompt is the number of a row."""

        def _build_prompts(self, words):
            return [SimpleNamespace(base=each, word=each) for each in words]

        def _validate_prompts_are_same_length(self, prompts):
            pass

    began, targets = time.perf_counter(), torch.nn.functional.one_hot(letters[0])
    options = {"batch_size": 64, "num_epochs": 50, "weight_decay": 1e-4, "device": sae.device}
    probe = train_multi_probe(x[0], targets, **options, show_progress=False)
    train, test = (list(enumerate(each.tolist())) for each in letters[:2])
    probes = sparse.train_k_sparse_probes(sae, train, x[0], range(1, 11), precalc_sae_acts=True)
    raw = sparse.eval_probe_and_sae_k_sparse_raw_scores(sae, probe, probes, test, x[1], 512)
    table = sparse.build_metrics_df(raw, sparse.sae_k_sparse_metadata(sae, probe, probes, "sae", 0), 10)
    sparse.add_feature_splits_to_metrics_df(table, 10)
    model = SimpleNamespace(
        run_with_cache=lambda rows, names_filter: (None, {names_filter[0]: x[2][rows, None]})
    )
    calculator, figures = Calculator(model, [], word_token_pos=-1, batch_size=256), []
    for letter, row in table[table.f1_probe > 0.6].iterrows():
        words = raw.token[(raw.answer_letter == row.letter) & (raw[f"score_probe_{row.letter}"] > 0)].tolist()
        found = calculator.calculate_absorption(sae, words, probe.weights[letter], row.split_feats, 0, False)
        means = np.mean(
            [(each.absorption_fraction, each.is_full_absorption) for each in found.word_results], 0
        )
        figures.append([*means.tolist(), len(row.split_feats)])
    names = "mean_absorption_fraction_score", "mean_full_absorption_score", "mean_num_split_features"
    return dict(zip(names, np.transpose(figures).tolist(), strict=True)), time.perf_counter() - began


def answer(metric, weights, **given):
    return {"sae_probes": sae_probes, "absorption": absorption}[metric](Sae(**weights), **given)


if __name__ == "__main__":
    serve(answer)
