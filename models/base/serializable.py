"""Conversion of a module's weights and tables to and from the model store's named arrays."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from domain.arrays import Array
from models.stored_names import get_attribute_name


class Serializable(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tables: dict[str, Array] = {}  # Stored with the weights, but never moved to a GPU.

    def export_arrays(self) -> dict[str, Array]:
        """Return the weights and tables of this module and its submodules, by stored name."""
        arrays = {
            name: weight.detach().cpu().numpy() for name, weight in self._get_weights().items()
        }
        for path, module in self._get_serializable_modules().items():
            for key, table in module.tables.items():
                arrays[f"{path}.{key}".lstrip(".")] = table
        return arrays

    def restore_arrays(self, arrays: Mapping[str, Array]) -> None:
        """Load exported `arrays` without copying them, so that memory-mapped files stay shared."""
        weights = self._get_weights()
        for name, weight in weights.items():
            weight.data = torch.from_numpy(arrays[name])
        modules = self._get_serializable_modules()
        for name in arrays.keys() - weights.keys():
            path, _, key = name.rpartition(".")
            modules[path].tables[key] = arrays[name]

    def _get_weights(self) -> dict[str, Tensor]:
        weights = self.state_dict(keep_vars=True)
        return {self._get_stored_path(path): weight for path, weight in weights.items()}

    def _get_serializable_modules(self) -> dict[str, Serializable]:
        return {
            self._get_stored_path(path): module
            for path, module in self.named_modules()
            if isinstance(module, Serializable)
        }

    def _get_stored_path(self, path: str) -> str:
        """Translate each attribute of the dotted `path` to its stored name."""
        owner: Any = self
        stored_names = []
        for attribute in path.split(".") if path else ():
            stored_names.append(get_attribute_name(type(owner), attribute))
            owner = getattr(owner, attribute)
        return ".".join(stored_names)
