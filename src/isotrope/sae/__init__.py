"""The trained SAE, and one file for each architecture."""

from isotrope.sae.jumprelu import JumpRelu
from isotrope.sae.model import SAE
from isotrope.sae.relu import Relu
from isotrope.sae.topk import TopK

__all__ = ["SAE", "JumpRelu", "Relu", "TopK"]
