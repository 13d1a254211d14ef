"""The trained SAE."""

from isotrope.sae.activations import Activation, JumpRelu, Relu, TopK
from isotrope.sae.model import SAE
from isotrope.sae.transcoder import Transcoder

__all__ = ["SAE", "Activation", "JumpRelu", "Relu", "TopK", "Transcoder"]
