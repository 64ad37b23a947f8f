"""Whether writing to one array would change what another one reads.

Each side is unwrapped down to the arrays that hold values, through wrappers and Dask graphs, and the places
of those are compared. What a function opens by a name that it computes cannot be seen.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import BuiltinMethodType, FunctionType, MethodType, MethodWrapperType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from fastconv._core import places
from fastconv._core.places import Place, is_a

_CONTAINERS = (list, tuple, set, frozenset, dict)
_INERT = (type(None), int, float, slice, type, ModuleType, np.dtype, np.generic)
_HOLDERS = (("h5py", "Dataset"), ("zarr", "Array"), ("netCDF4", "Variable"), ("tables", "Leaf"))


def overlaps(out: Any, source: Any) -> bool:
    """Whether filling `out` could change a value of `source`. Quick for arrays that NumPy allocated."""
    if isinstance(out, np.ndarray) and isinstance(source, np.ndarray):
        in_memory = Place(places.MEMORY, out).meets(Place(places.MEMORY, source))
        if in_memory or not _may_map_one_file(out, source):
            return in_memory
    mappings = functools.cache(places.file_mappings)
    written = [
        place
        for part in _parts(out)
        if not _is_name(part) and not _is_bookkeeping(part, out)
        for place in _places(part, mappings, writing=True)
    ]
    names = set()
    for part in _parts(source):
        if _is_name(part):
            names.add(os.fspath(part))
        elif any(read.meets(place) for read in _places(part, mappings, writing=False) for place in written):
            return True
    return _named_in(names, [place for place in written if place.home != places.MEMORY])


def _may_map_one_file(a: np.ndarray, b: np.ndarray) -> bool:
    """Listing the process's mappings takes a millisecond, which calls between two tensors are spared."""
    if places.owns_its_memory(a) or places.owns_its_memory(b):
        return False
    return not all(is_a(places.root(array).base, "torch", "Tensor") for array in (a, b))


def _is_name(value: Any) -> bool:
    return isinstance(value, (str, os.PathLike))


def _is_bookkeeping(part: Any, out: Any) -> bool:
    """Wrappers may share small tables, such as coordinates, to which nothing is written."""
    return (
        isinstance(part, np.ndarray) and part is not out and part.ndim < 2 and part.size < np.prod(out.shape)
    )


def _named_in(names: set[str], written: list[Place]) -> bool:
    """What holds the path of a file reads it; or, if the file has members, those that it names."""
    if not written:
        return False
    members = {name.strip("/") for name in names}
    homes = frozenset().union(*(places.file_identity(name.removeprefix("file://")) for name in names))
    return any(place.home & homes and (not place.names or place.names & members) for place in written)


def _places(part: Any, mappings: Any, writing: bool) -> Iterator[Place]:
    if isinstance(part, np.ndarray):
        yield Place(places.MEMORY, part)
        if not places.owns_its_memory(part):
            yield from places.mapped_places(part, mappings(), writing)
    elif is_a(part, "h5py", "Dataset"):
        yield from places.hdf5_places(part) if part else ()  # a closed one is false
    elif is_a(part, "zarr", "Array"):
        yield places.zarr_place(part)
    elif is_a(part, "netCDF4", "Variable"):
        yield places.netcdf_place(part)
    elif is_a(part, "tables", "Leaf"):
        yield places.pytables_place(part)
    else:
        yield Place(frozenset({id(part)}))


def _is_array(value: Any) -> bool:
    return hasattr(type(value), "__getitem__") and not isinstance(value, type) and hasattr(value, "shape")


class _Traits(NamedTuple):
    """What is looked up once for a class, since a graph may hold millions of objects."""

    library: str
    is_inert: bool
    is_leaf: bool
    slots: list[str]


@functools.lru_cache(maxsize=1024)
def _traits(cls: type) -> _Traits:
    holders = tuple(getattr(sys.modules.get(module), name, ()) for module, name in _HOLDERS)
    slots = [name for base in cls.__mro__ for name in vars(base).get("__slots__", ()) if name[:2] != "__"]
    is_leaf = issubclass(cls, (str, os.PathLike, np.ndarray, holders))
    return _Traits(str(cls.__module__).partition(".")[0], issubclass(cls, _INERT), is_leaf, slots)


def _parts(root: Any) -> Iterator[Any]:
    """Every array that `root` is or wraps, and every string that a wrapper or a Dask graph holds."""
    pending, seen = [([root], False)], {}
    while pending:
        values, in_graph = pending.pop()
        for value in values:
            if (traits := _traits(value.__class__)).is_inert or id(value) in seen:
                continue
            seen[id(value)] = value  # kept alive, or another object could take its id
            if traits.is_leaf:
                yield value
            elif isinstance(value, _CONTAINERS):
                pending.append((list(value.values() if isinstance(value, dict) else value), in_graph))
            else:
                if is_array := _is_array(value):
                    yield value
                is_graph = in_graph or traits.library == "dask"
                pending.append((_contents(value, is_array, is_graph), is_graph))


def _attributes(value: Any) -> list[Any]:
    slots = [getattr(value, name, None) for name in _traits(value.__class__).slots]
    return [*getattr(value, "__dict__", {}).values(), *slots]


def _captured(function: FunctionType) -> list[Any]:
    """What a function can reach without being handed it."""
    found = [function.__defaults__, function.__kwdefaults__]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # not assigned yet
            found.append(cell.cell_contents)
    named = (function.__globals__.get(name) for name in function.__code__.co_names)
    return found + [value for value in named if _is_array(value) or _is_name(value)]


def _contents(value: Any, is_array: bool, in_graph: bool) -> list[Any]:
    library = _traits(value.__class__).library
    if library == "xarray" and is_array:
        if hasattr(type(value), "get_array"):  # a variable of a file, not read yet
            return [value.get_array()]
        if hasattr(type(value), "get_variable"):
            return [value.get_variable().data]
        if hasattr(type(value), "variable"):  # without its coordinates
            return [value.variable]
        if is_a(value, "xarray", "Variable"):
            return [value._data]
    if library == "h5netcdf" and is_array:
        return [value._h5ds]
    if library == "torch" and is_array:
        return [value.detach().numpy()] if value.is_cpu and "bfloat" not in str(value.dtype) else []
    if is_array and library != "dask":
        return _attributes(value)
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, FunctionType):
        return _captured(value)
    if isinstance(value, MethodType):
        return [
            value.__func__,
            *([value.__self__] if _is_array(value.__self__) else _attributes(value.__self__)),
        ]
    if isinstance(value, (BuiltinMethodType, MethodWrapperType)):
        return [value.__self__]
    # Dask's layers and tasks are searched as they are: listing the tasks of a large graph takes long.
    return _attributes(value) if library == "dask" or (in_graph and callable(value)) else []
