"""The seconds that sae-bench's sparse probing takes."""

import torch
from harness import serve, timed
from saebench_functions import probing, top_k_sae


@torch.no_grad()
def answer(weights, k, classes):
    sae = top_k_sae(weights, k)
    return timed(lambda: probing(sae, classes))[0]


if __name__ == "__main__":
    serve(answer)
