"""CLT-Forge's JumpReLU step, in bfloat16 throughout and with fused Adam."""

import sys

import torch
from harness import median_seconds, serve


def answer(clone, rows, layers, width, device, reduced):
    sys.path.append(f"{clone}/src")
    from clt_forge.clt import CLT
    from clt_forge.config import CLTConfig

    sizes = {
        "n_layers": layers,
        "d_in": rows.shape[1] // (2 * layers),
        "d_latent": width,
        "context_size": 128,
    }
    jump = {"jumprelu_bandwidth": 1, "jumprelu_init_threshold": 0.03, "l0_coefficient": 1e-3}
    others = {"normalize_decoder": False, "dead_feature_window": 1000, "cross_layer_decoders": True}
    kind = "bfloat16" if reduced else "float32"
    clt = CLT(CLTConfig(device=device, dtype=kind, seed=0, model_name="none", **sizes, **jump, **others))
    optimiser = torch.optim.Adam(clt.parameters(), 1e-4, fused=True)

    def step(batch):
        with torch.autocast(device, torch.bfloat16, enabled=reduced):
            loss = clt(*batch.view(len(batch), 2, layers, -1).unbind(1), 1e-3, 1e-7, return_metrics=False)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()

    return median_seconds(step, [rows.to(device)] * 3, warm_up=1)


if __name__ == "__main__":
    serve(answer)
