"""Lets dictionary_learning's trainers be imported without its activation buffer, which needs nnsight."""

import sys
from unittest.mock import MagicMock

sys.modules["nnsight"] = MagicMock()
