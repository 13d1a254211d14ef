"""The trained SAE."""

from isotrope.sae.activations import Activation, JumpRelu, Relu, TopK
from isotrope.sae.cross_layer import CrossLayerTranscoder
from isotrope.sae.crosscoder import Crosscoder
from isotrope.sae.model import SAE
from isotrope.sae.transcoder import Transcoder

__all__ = [
    "SAE",
    "Activation",
    "CrossLayerTranscoder",
    "Crosscoder",
    "JumpRelu",
    "Relu",
    "TopK",
    "Transcoder",
]
