"""Runs a PyTorch model's convolutions on fastconv, for inference on the CPU."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from fastconv._io.extras import needs_extra

with needs_extra("torch", "fastconv.torch"):
    import torch

from fastconv.torch._copy import copy_model
from fastconv.torch._graph import leaves
from fastconv.torch._program import compile_modules, describe

__all__ = ["Accelerated", "accelerate"]

_INFERENCE_ONLY = "fastconv.torch is for inference only"


class Accelerated(torch.nn.Module):
    """What `accelerate` returns. Its attributes, items and state dict are those of its copy of the model."""

    _model: Any

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        # Without tables of its own, it finds the model's, so parameters and children keep their names.
        del vars(self)["_modules"], vars(self)["_parameters"], vars(self)["_buffers"]
        vars(self).update(_model=model, training=False)
        compile_modules(model)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._model.training:
            raise RuntimeError(f"{_INFERENCE_ONLY}, and the model is in training mode: call eval()")
        if torch.is_grad_enabled() and any(
            getattr(x, "requires_grad", False) for x in leaves((args, kwargs))
        ):
            raise RuntimeError(
                f"{_INFERENCE_ONLY}, and an input requires a gradient: detach it, or use torch.no_grad()"
            )
        with torch.no_grad():
            return self._model(*args, **kwargs)

    def train(self, mode: bool = True) -> Accelerated:
        if mode:
            raise RuntimeError(f"{_INFERENCE_ONLY}: train the original model, and accelerate it again")
        self._model.train(False)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._model.state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        """A parent's load_state_dict comes through here."""
        self._model._load_from_state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        result = self._model.load_state_dict(*args, **kwargs)
        compile_modules(self._model.requires_grad_(False))
        return result

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        """Every change of type or device comes through here."""
        with torch.inference_mode(False):
            self._model._apply(*args, **kwargs)
        compile_modules(self._model)
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if torch.is_inference_mode_enabled():  # weights made in it do not count their changes
            vars(self)["_model"] = copy_model(self._model)
        compile_modules(self._model)

    def __getattr__(self, name: str) -> Any:
        if "_model" not in vars(self) or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self) or hasattr(type(self), name):
            object.__setattr__(self, name, value)
        else:
            setattr(self._model, name, value)

    def __getitem__(self, key: Any) -> Any:
        return self._model[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._model[key] = value

    def __delitem__(self, key: Any) -> None:
        del self._model[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._model)

    def __len__(self) -> int:
        return len(self._model)

    def __bool__(self) -> bool:
        return bool(self._model)

    def __repr__(self) -> str:
        lines = "".join(f"\n  {line}" for line in describe(self._model) or ["nothing was replaced"])
        return f"Accelerated {type(self._model).__name__}({lines}\n)"


def accelerate(model: torch.nn.Module) -> Accelerated:
    """Return a copy of `model` whose convolutions run on fastconv. Print it to see what was replaced.

    The model must be in evaluation mode, and is left as it was. The copy gives no gradients.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    model = model._model if isinstance(model, Accelerated) else model
    for name, module in model.named_modules(prefix="model"):
        if getattr(module, "training", False):
            raise ValueError(f"{_INFERENCE_ONLY}, and {name} is in training mode: call model.eval() first")
    return Accelerated(copy_model(model))
