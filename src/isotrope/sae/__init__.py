"""The trained SAE, and one file for each architecture."""

from isotrope.sae.jumprelu import JumpRelu
from isotrope.sae.model import SAE
from isotrope.sae.relu import Relu
from isotrope.sae.topk import TopK
from isotrope.sae.transcoder import Transcoder

__all__ = ["SAE", "JumpRelu", "Relu", "TopK", "Transcoder"]
