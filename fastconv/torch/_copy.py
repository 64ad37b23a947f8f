"""Copies a model so that its hooks still reach what they were written to reach."""

from __future__ import annotations

import copy
import functools
import types
from collections import OrderedDict
from contextlib import suppress
from typing import Any

import torch
from torch import nn

_HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks")


def _rebound(hook: Any, copies: dict[int, Any]) -> Any:
    """What belongs to the model becomes the copy's. The rest, such as a list to record in, is shared."""
    if isinstance(hook, types.MethodType):
        return types.MethodType(hook.__func__, _rebound(hook.__self__, copies))
    if isinstance(hook, functools.partial):
        args = [_rebound(value, copies) for value in hook.args]
        keywords = {name: _rebound(value, copies) for name, value in hook.keywords.items()}
        return functools.partial(_rebound(hook.func, copies), *args, **keywords)
    if not isinstance(hook, types.FunctionType):
        return copies.get(id(hook), hook)
    cells = list(hook.__closure__ or ())
    for index, cell in enumerate(cells):
        with suppress(KeyError, ValueError):  # not the model's, or not yet assigned
            cells[index] = types.CellType(copies[id(cell.cell_contents)])
    defaults = tuple(copies.get(id(value), value) for value in hook.__defaults__ or ())
    function = types.FunctionType(hook.__code__, hook.__globals__, hook.__name__, defaults, tuple(cells))
    function.__kwdefaults__ = hook.__kwdefaults__
    unchanged = tuple(map(id, (*cells, *defaults))) == tuple(
        map(id, (*(hook.__closure__ or ()), *(hook.__defaults__ or ())))
    )
    return hook if unchanged else functools.update_wrapper(function, hook)


def _rebind_functions(value: Any, copies: dict[int, Any], seen: set[int]) -> Any:
    """deepcopy shares functions, so `lambda x: self.conv(x)` would still run the original."""
    if isinstance(value, types.FunctionType):
        return _rebound(value, copies)
    if type(value) is tuple:
        return tuple(_rebind_functions(item, copies, seen) for item in value)
    if type(value) in (list, dict) and id(value) not in seen:
        seen.add(id(value))
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            value[key] = _rebind_functions(value[key], copies, seen)
    return value


def copy_model(model: nn.Module) -> nn.Module:
    tables = [getattr(module, name) for module in model.modules() for name in _HOOK_TABLES]
    copies: dict[int, Any] = {id(table): OrderedDict() for table in tables}
    with torch.inference_mode(False):  # or the weights would not count their changes
        for module in model.modules():
            for value in (*vars(module).values(), *module._buffers.values()):
                if isinstance(value, torch.Tensor) and not value.is_leaf:  # which deepcopy refuses
                    copies[id(value)] = value.detach().clone()
        result = copy.deepcopy(model, copies)
    for table in tables:
        copies[id(table)].update({key: _rebound(hook, copies) for key, hook in table.items()})
    for module in result.modules():
        _rebind_functions(vars(module), copies, set())
    for parameter in result.parameters():
        parameter.requires_grad, parameter.grad = False, None
    return result
