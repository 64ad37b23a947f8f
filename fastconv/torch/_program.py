"""Gives each module a `forward` that runs its fused recording whenever that still means the same."""

from __future__ import annotations

import itertools
import operator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as torch_modules

from fastconv.torch._fusion import fuse
from fastconv.torch._graph import Node, Values, is_plain
from fastconv.torch._steps import Step
from fastconv.torch._trace import is_tracing, record, trace

# These branch on their input's rank, so each is recorded as one call.
_NORMS = {nn.BatchNorm2d.forward: "batch_norm", nn.InstanceNorm2d.forward: "instance_norm"}
_TORCHS_OWN = set(vars(nn.Module()))
_version = operator.attrgetter("_version")


def _hooks(module: nn.Module) -> list[Any]:
    return [module._forward_hooks, module._forward_pre_hooks]


class _Snapshot:
    """Notices a change to the attributes, weights, children or hooks that a recording took for granted."""

    def __init__(self, modules: list[nn.Module]) -> None:
        held = [table for m in modules for table in (vars(m), m._modules, m._parameters, m._buffers)]
        held += [hooks for module in modules[1:] for hooks in _hooks(module)]
        self._empty = [table for table in held if not table]  # most are, and that is quicker to check
        self._views: list[Any] = [table.values() for table in held if table]
        pending = [value for m in modules for name, value in vars(m).items() if name not in _TORCHS_OWN]
        seen = set()
        while pending:
            if isinstance(value := pending.pop(), (tuple, list, dict)) and id(value) not in seen:
                seen.add(id(value))
                items = value.values() if isinstance(value, dict) else value
                pending += items
                if not isinstance(value, tuple) or any(isinstance(item, torch.Tensor) for item in value):
                    self._views.append(items)
        self._values: list[Any] = list(itertools.chain.from_iterable(self._views))
        self._tensors = [
            v for v in self._values if type(v) in (torch.Tensor, nn.Parameter) and not v.is_inference()
        ]
        self._versions = list(map(_version, self._tensors))

    def holds(self) -> bool:
        values = list(itertools.chain.from_iterable(self._views))
        return (
            not any(self._empty)
            and len(values) == len(self._values)
            and all(map(operator.is_, values, self._values))
            and list(map(_version, self._tensors)) == self._versions
        )


class Program:
    def __init__(self, nodes: list[Node], modules: list[nn.Module]) -> None:
        self.inputs = [node for node in nodes if node.function is None]
        self.steps, self._result = fuse(nodes[len(self.inputs) :]), nodes[-1]
        self._snapshot = _Snapshot(modules)
        last_reader = {source: step for step in self.steps for source in step.inputs}
        self._spent = [
            [node for node in set(step.inputs) if last_reader[node] is step] for step in self.steps
        ]

    def accepts(self, args: tuple) -> bool:
        return (
            len(args) == len(self.inputs)
            and all(is_plain(x) and not (x.requires_grad and torch.is_grad_enabled()) for x in args)
            and not (torch_modules._global_forward_hooks or torch_modules._global_forward_pre_hooks)
            and not (torch.is_autocast_enabled("cpu") or torch.jit.is_tracing())
            and self._snapshot.holds()
        )

    def run(self, args: tuple) -> Any:
        values: Values = dict(zip(self.inputs, args, strict=True))
        for step, spent in zip(self.steps, self._spent, strict=True):
            step.run(values)
            for node in spent:
                del values[node]
        return values[self._result]


class Forward:
    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.program: Program | None = None
        self.is_pure = False  # whether a parent's recording may run through it

    @property
    def __wrapped__(self) -> Any:
        """The class's own. Under this name, inspect finds its signature."""
        return type(self.module).forward.__get__(self.module)

    def __reduce__(self) -> tuple[Any, ...]:
        return Forward, (self.module,)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.__wrapped__(*args, **kwargs)
        if is_tracing():
            if name := _NORMS.get(type(self.module).forward):
                return record(name, _Whole(self.module), args, kwargs)
        elif self.program and not kwargs and self.program.accepts(args):
            return self.program.run(args)
        return self.__wrapped__(*args, **kwargs)


class _Whole:
    """A norm layer as one call."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return type(self.module).forward(self.module, *args, **kwargs)


def _can_inline(module: nn.Module) -> bool:
    forward = vars(module).get("forward")
    return isinstance(forward, Forward) and forward.is_pure and not any(_hooks(module))


def _trace_sequence(module: Any) -> tuple[list[Node] | None, list[nn.Module]]:
    """A Sequential's code is known, so the children that cannot be recorded can simply be called."""
    inlined = [child for child in module if _can_inline(child) and _traces(child)]
    modules = [module, *(part for child in inlined for part in child.modules())]

    def run(x: Any) -> Any:
        for child in module:
            x = child(x) if child in inlined else record("module", child, (x,))
        return x

    return trace(run, modules), modules


def _traces(module: nn.Module) -> bool:
    return trace(module.forward, list(module.modules())) is not None


def _compile(module: nn.Module, seen: set[nn.Module]) -> None:
    """Children first: a module is recorded only if none inside it has a hook."""
    if module in seen or isinstance(module, torch.jit.ScriptModule):
        return
    seen.add(module)
    for child in module.children():
        _compile(child, seen)
    if not isinstance(vars(module).get("forward", Forward(module)), Forward):
        return  # someone has already given it another
    forward = vars(module)["forward"] = Forward(module)
    forward.is_pure = all(map(_can_inline, module.children()))
    modules = list(module.modules())
    nodes = trace(forward, modules) if forward.is_pure else None
    if nodes is None and type(module).forward is nn.Sequential.forward:
        nodes, modules = _trace_sequence(module)
    if nodes is not None:
        program = Program(nodes, modules)
        forward.program = program if any(isinstance(step, Step) for step in program.steps) else None


def compile_modules(model: nn.Module) -> None:
    with ThreadPoolExecutor(1) as thread:
        thread.submit(_compile, model, set()).result()


def describe(model: nn.Module) -> list[str]:
    """A line for each step that a plain call would run, and for each convolution that stays torch's."""
    owners = {id(p): name for name, module in model.named_modules() for p in module.parameters(recurse=False)}
    lines, seen = [], set()

    def visit(module: nn.Module, path: str) -> None:
        if module in seen:
            return
        seen.add(module)
        program = getattr(vars(module).get("forward"), "program", None)
        if program is None and isinstance(module, nn.modules.conv._ConvNd):
            lines.append(f"{path or 'model'}: {type(module).__name__}, left to torch")
        called = [step.function for step in program.steps if isinstance(step, Node)] if program else None
        for step in program.steps if program else ():
            node = step.nodes[0] if isinstance(step, Step) else step
            if (isinstance(step, Step) and node.name not in ("cat", "concat")) or node.name.startswith(
                "conv"
            ):
                weight = step.weight if hasattr(step, "weight") else node.arguments(weight=0)["weight"]
                where = owners.get(id(weight), path) or "model"
                names = [_plain_name(part.name) for part in step.nodes] if isinstance(step, Step) else None
                lines.append(
                    f"{where}: fastconv {' + '.join(names)}"
                    if names
                    else f"{where}: {node.name}, left to torch"
                )
        for name, child in module.named_children():
            if called is None or any(child is function for function in called):
                visit(child, f"{path}.{name}".lstrip("."))

    visit(model, "")
    return lines


def _plain_name(name: str) -> str:
    return {"iadd": "add", "hardtanh": "relu6"}.get(name, name).rstrip("_")
