"""Every architecture's loss as its paper defines it: dense, in raw space, apart from the package's."""

import torch
from torch.nn.functional import normalize


def largest(pre, k):
    return pre * (pre >= pre.topk(k).values[..., -1:])


def step_at(pre, threshold, bandwidth):
    """H(pre − θ), whose derivative in θ is a rectangle, and in pre is 0."""
    ramp = -threshold / bandwidth * (((pre - threshold).abs() < bandwidth / 2) & (pre > 0))
    return (pre > threshold).double() + ramp - ramp.detach()


class Reference:
    def __init__(self, trainer, downstream=None):
        """`downstream` is a further loss, of the raw output."""
        self.recipe, self.space, self.trainer = trainer.recipe, trainer.space, trainer
        weights, factor, self.downstream = trainer.weights, trainer.recipe.bias_lr_factor, downstream
        self.named = {name: each.cpu().double().requires_grad_() for name, each in weights.named().items()}
        self.parameters = list(self.named.values())
        factors = dict.fromkeys(["b_enc", "b_dec", "b_mag"], factor)
        factors |= dict.fromkeys(["log_threshold", "r_mag"], factor**0.5)
        factors["encoder"] = self.recipe.encoder_lr_factor
        self.followed = self.named["decoder"].detach().clone()
        groups = [{"params": [each], "factor": factors.get(name, 1)} for name, each in self.named.items()]
        self.optimiser = torch.optim.Adam(groups, betas=self.recipe.betas)
        self.idle, self.dead = torch.zeros(self.recipe.width), torch.tensor(False)

    def squared(self, error):
        """The mean squared raw error, after as much whitening as the loss takes."""
        whitener, power = self.space.whitener, self.recipe.whitening.loss_whitening
        return (error @ whitener.basis.T * whitener.gains**power).square().sum(
            1
        ).mean() / self.space.loss_unit

    def loss(self, rows, step):
        p, recipe, whitener = self.named, self.recipe, self.space.whitener
        x, y = rows[:, : recipe.d_in], rows[:, -recipe.d_out :]
        z = self.space.input_whitener.whiten(x) if recipe.transcode else whitener.whiten(x) - p["b_dec"]
        offset = p["b_dec"] + (z @ p["skip"].T if recipe.skip else 0)
        projection = z @ p["encoder"].T
        pre = f = (projection + p["b_enc"]).relu()
        weight = recipe.penalty and self._penalty_weight(step)

        def error_of(latents, decoder=p["decoder"], offset=offset):
            return y - whitener.dewhiten(latents @ decoder + offset)

        def fidelity(error, auxiliary=False):
            if auxiliary or not self.downstream:
                return self.squared(error)
            return (self.squared(error) + self.downstream(y - error)) / 2

        if recipe.arch == "relu":
            return fidelity(error_of(f)) + weight * (f * p["decoder"].norm(dim=1)).sum(1).mean()
        if recipe.arch == "jumprelu":
            threshold = p["log_threshold"].exp()
            fires = step_at(pre.detach(), threshold, self.recipe.bandwidth)
            f = pre * fires.detach() + threshold.detach() * (fires - fires.detach())
            return fidelity(error_of(f)) + weight * fires.sum(1).mean()
        if recipe.arch == "gated":
            f = (pre > 0) * (projection * p["r_mag"].exp() + p["b_mag"]).relu()
            frozen = error_of(pre, p["decoder"].detach(), offset.detach())
            return fidelity(error_of(f)) + weight * pre.sum(1).mean() + self.squared(frozen)

        k = int(recipe.l0)
        f = largest(pre, k) if recipe.arch == "topk" else largest(pre.flatten(), k * len(x)).view_as(pre)
        prefixes = recipe.prefixes or [recipe.width]
        losses = [fidelity(error_of(f[:, :n], p["decoder"][:n]), n < recipe.width) for n in prefixes]
        loss, error = sum(losses) / len(prefixes), error_of(f).detach()
        self.idle = (self.idle + len(x)) * (f.sum(0) == 0)
        self.dead = self.idle >= recipe.dead_after
        if self.dead.any():
            dead = largest(pre[:, self.dead], min(y.shape[1] // 2, int(self.dead.sum())))
            guess = dead @ p["decoder"][self.dead] @ whitener.inverse.T
            loss = loss + self.squared(error - guess) / self.squared(error - error.mean(0)) / 32
        return loss

    def _penalty_weight(self, step):
        plan = self.recipe.penalty
        if plan.target_l0:
            return float(self.weight)
        return plan.weight * plan.unit * min(step / plan.warmup_steps, 1)

    def backward(self, x, step):
        """Before the trainer's own, which moves a steered penalty."""
        if self.recipe.penalty:
            self.weight = self.trainer.architecture.penalty.at(step)
        self.optimiser.zero_grad()
        self.loss(x.double(), step).backward()
        decoder = self.parameters[1]
        if self.recipe.unit_decoder:
            decoder.grad -= (decoder.grad * decoder.data).sum(1, keepdim=True) * decoder.data
        return [each.grad.clone() for each in self.parameters]

    def couple(self):
        """What comes before every eighth step."""
        whitener, decoder = self.space.whitener, self.named["decoder"].detach()
        covariance = whitener.basis.T * whitener.variances @ whitener.basis
        variances = (whitener.matrix @ covariance @ whitener.matrix.T).diagonal()
        gains = (variances / variances.mean() + 0.01) ** -0.5
        gains = self.recipe.encoder_coupling * gains / gains.square().mean().sqrt()
        if self.recipe.encoder_coupling:
            self.named["encoder"].data += gains * (decoder - self.followed)
        self.followed = decoder.clone()

    def update(self, step):
        norm = torch.nn.utils.clip_grad_norm_(self.parameters, 1.0)
        for group in self.optimiser.param_groups:
            group["lr"] = self.recipe.learning_rate(step) * group["factor"]
        self.optimiser.step()
        if self.recipe.unit_decoder:
            self.parameters[1].data = normalize(self.parameters[1].data)
        return norm
