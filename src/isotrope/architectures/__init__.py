"""What an SAE computes and what it is trained to lower. One file for each architecture."""

from isotrope.architectures.auxk import auxk_loss
from isotrope.architectures.base import Architecture, Penalised
from isotrope.architectures.batch import Batch
from isotrope.architectures.batchtopk import BatchTopK
from isotrope.architectures.gated import Gated
from isotrope.architectures.jumprelu import JumpReLU
from isotrope.architectures.matryoshka import Matryoshka
from isotrope.architectures.registry import ARCHITECTURES, architecture_for, architecture_named, register
from isotrope.architectures.relu import ReLU
from isotrope.architectures.topk import TopK

__all__ = [
    "ARCHITECTURES",
    "Architecture",
    "Batch",
    "BatchTopK",
    "Gated",
    "JumpReLU",
    "Matryoshka",
    "Penalised",
    "ReLU",
    "TopK",
    "architecture_for",
    "architecture_named",
    "auxk_loss",
    "register",
]
