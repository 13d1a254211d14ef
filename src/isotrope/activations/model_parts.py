"""The parts that a `transformers` model is loaded in: its blocks, its head, and the rest."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from isotrope.activations.encoders import CAUSAL, encoder_of, kind_of_model
from isotrope.errors import InputError


def path_of(model: Any, part: nn.Module | None) -> str | None:
    return next((name for name, module in model.named_modules() if module is part), None)


def is_within(path: str, part: str | None) -> bool:
    return part is not None and f"{path}.".startswith(f"{part}.")


def _entry_path(model: Any) -> str:
    """Of the part that first meets the input."""
    is_causal = kind_of_model(model.config) == CAUSAL
    return path_of(model, model.get_input_embeddings() if is_causal else encoder_of(model)) or ""


def blocks_path(model: Any) -> str:
    """Of the list of blocks that is read. A decoder, or a tower for other input, has such a list too."""
    embedding = _entry_path(model).split(".")
    depth = getattr(encoder_of(model).config.get_text_config(), "num_hidden_layers", None)
    lists = {name: each for name, each in model.named_modules() if isinstance(each, nn.ModuleList)}

    def likelihood(name: str) -> tuple[int, bool, int]:
        shared = [i for i in range(len(embedding)) if name.split(".")[: i + 1] == embedding[: i + 1]]
        return len(shared), len(lists[name]) == depth, sum(each.numel() for each in lists[name].parameters())

    outermost = [name for name in lists if not any(is_within(name, other) for other in lists.keys() - {name})]
    if not outermost:
        raise InputError(f"cannot find the blocks of {type(model).__name__}")
    return max(outermost, key=likelihood)


def tower_paths(model: Any) -> list[str]:
    """Of the models within it that the input never passes through."""
    from transformers import PreTrainedModel

    used = blocks_path(model), _entry_path(model)
    return [
        name
        for name, module in model.named_modules()
        if name and isinstance(module, PreTrainedModel) and not any(is_within(each, name) for each in used)
    ]


def bytes_of(tensors: Iterable[Any]) -> int:
    """Tied weights count once."""
    return sum(each.nbytes for each in set(tensors))


def is_matrix(tensor: Tensor) -> bool:
    """Quantised weights are left to the layers that know them."""
    return tensor.ndim > 1 and tensor.is_floating_point() and tensor.itemsize > 1
