"""Where an array's values lie, in terms that do not depend on the handle through which it was reached."""

from __future__ import annotations

import mmap
import os
import re
import sys
from collections.abc import Hashable, Iterator
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from fastconv._core import system

MEMORY = frozenset({"memory"})


class Place(NamedTuple):
    """A part of memory, of a file or of a store. With neither a layout nor names, it is the whole."""

    home: frozenset[Hashable]  # two homes are one if they share any of these identities
    layout: np.ndarray | None = None  # only its addresses count: never read its values
    names: frozenset[Hashable] = frozenset()

    def meets(self, other: Place) -> bool:
        if self.home.isdisjoint(other.home):
            return False
        if self.layout is not None and other.layout is not None:
            try:
                return np.shares_memory(self.layout, other.layout, max_work=10_000)  # type: ignore[arg-type, unused-ignore]
            except np.exceptions.TooHardError:
                return True
        return not (self.names and other.names and self.names.isdisjoint(other.names))

    def __repr__(self) -> str:
        return f"Place({set(self.home)}, names={set(self.names)})"


def is_a(value: Any, module: str, name: str) -> bool:
    """isinstance, without importing a library that the program has not."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def file_identity(path: Any) -> frozenset[Hashable]:
    """What every spelling of a path, and every link to it, has in common. Empty if nothing is there."""
    return frozenset(filter(None, [system.file_key(path)]))


def _layout(offset: int, shape: tuple[int, ...], strides: tuple[int, ...] | None, size: int) -> np.ndarray:
    """An array whose addresses are positions in a file, so that NumPy can intersect two of them."""
    interface = {"data": (mmap.PAGESIZE + offset, True), "shape": shape, "strides": strides}
    return np.asarray(SimpleNamespace(__array_interface__=interface | {"typestr": f"V{size}", "version": 3}))


def root(array: np.ndarray) -> np.ndarray:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def owns_its_memory(array: np.ndarray) -> bool:
    """Whether NumPy allocated it, in which case no other address reaches the same values."""
    return root(array).flags.owndata


class Mapping(NamedTuple):
    addresses: range
    offset: int
    home: frozenset[Hashable]
    path: str
    shared: bool  # whether writes reach the file


def file_mappings() -> list[Mapping]:
    """Every mapped file, where the system lists them: also renamed ones, and those behind tensors."""
    found = []
    for line in system.mapping_lines():
        addresses, access, offset, device, inode, *path = line.rstrip("\n").split(maxsplit=5)
        if inode != "0":
            span = range(*(int(bound, 16) for bound in addresses.split("-")))
            home = frozenset({(device, inode)})
            found.append(Mapping(span, int(offset, 16), home, "".join(path), access.endswith("s")))
    return found


def _memmap_mapping(array: Any) -> Mapping | None:
    while array is not None and not isinstance(getattr(array, "base", None), mmap.mmap):
        array = getattr(array, "base", None)
    if not isinstance(array, np.memmap) or not array.filename:
        return None
    span = range(array.ctypes.data, array.ctypes.data + array.nbytes)
    return Mapping(span, array.offset, frozenset(), str(array.filename), array.mode != "c")


def mapped_places(array: np.ndarray, mappings: list[Mapping], writing: bool) -> Iterator[Place]:
    """The part of a file that an array maps. A copy-on-write mapping reads its file but never writes it."""
    address = array.ctypes.data
    mapping = next((m for m in mappings if address in m.addresses), None) or _memmap_mapping(array)
    if mapping and array.size and (mapping.shared or not writing):
        offset = address - mapping.addresses.start + mapping.offset
        layout = _layout(offset, array.shape, array.strides, array.itemsize)
        yield Place(mapping.home | file_identity(mapping.path), layout)


def _named(home: frozenset[Hashable], path: str) -> Place:
    return Place(home, names=frozenset({path.strip("/")}))


def netcdf_place(variable: Any) -> Place:
    group = variable.group()
    return _named(file_identity(group.filepath()) | {id(group)}, f"{group.path}/{variable.name}")


def pytables_place(node: Any) -> Place:
    return _named(file_identity(node._v_file.filename) | {id(node._v_file)}, node._v_pathname)


def _hdf5_home(file: Any) -> frozenset[Hashable]:
    if file.driver == "sec2":  # the descriptor stays right after a rename or a change of directory
        path = file.id.get_vfd_handle()
    elif file.driver == "fileobj":  # HDF5 is told only the repr of the file object
        path = (re.findall(r"name='(.*)'", file.filename) or [file.filename])[0]
    else:
        path = file.filename
    return file_identity(path) | {("hdf5", file.id.fileno)}


def _candidates(name: str, file: Any, variable: str) -> set[str]:
    """Each path at which HDF5 may look for a file that another one names."""
    origin = os.path.dirname(os.path.abspath(file.filename))
    prefixes = os.environ.get(variable, "").replace("${ORIGIN}", origin).split(os.pathsep)
    folders = (*prefixes, origin, os.path.dirname(os.path.realpath(file.filename)), "")
    names = (name,) if os.path.isabs(name) and os.path.exists(name) else (name, os.path.basename(name))
    for tail in names:
        if found := {path for folder in folders if os.path.exists(path := os.path.join(folder, tail))}:
            return found
    return set()


def hdf5_places(dataset: Any, visited: frozenset[Hashable] = frozenset()) -> Iterator[Place]:
    h5py, file = sys.modules["h5py"], dataset.file
    home, address = _hdf5_home(file), h5py.h5o.get_info(dataset.id).addr
    if (home, address) in visited:
        return
    visited |= {(home, address)}
    offset = dataset.id.get_offset() if dataset.id.get_storage_size() else None
    layout = None if offset is None else _layout(offset, (dataset.id.get_storage_size(),), None, 1)
    yield Place(home, layout, frozenset({address, (dataset.name or str(address)).strip("/")}))

    for name, start, length in dataset.external or ():
        for path in _candidates(name, file, "HDF5_EXTFILE_PREFIX"):
            yield Place(file_identity(path), _layout(start, (min(length, dataset.nbytes),), None, 1))
    sources = dataset.virtual_sources() if dataset.is_virtual else ()
    for name, member in {(source.file_name, source.dset_name) for source in sources}:
        if name == ".":
            yield from hdf5_places(file[member], visited) if member in file else ()
            continue
        for path in _candidates(name, file, "HDF5_VDS_PREFIX"):
            yield _named(file_identity(path), member)
            # The member may itself be a link, or virtual.
            with suppress(OSError, KeyError), h5py.File(path, "r") as source:
                yield from list(hdf5_places(source[member], visited))


def _folder_place(root: Any, path: str) -> Place:
    folder = os.path.join(root, path)
    return Place(file_identity(folder) | file_identity(os.path.join(folder, "c")))  # "c" holds the chunks


def _url_place(protocols: Any, root: str, path: str) -> Place:
    key = "/".join(part for part in f"{root}/{path}".split("/") if part not in ("", "."))
    return Place(frozenset((protocol, key) for protocol in protocols))


def _fsspec_place(files: Any, root: str, path: str) -> Place:
    while True:  # adapters, caches and views of a folder stand before the real file system
        if is_a(files, "fsspec.implementations.dirfs", "DirFileSystem"):
            root = f"{files.path}/{root}"
        own = object.__getattribute__(files, "__dict__")  # a cache answers for the file system inside it
        inner = own.get("sync_fs") or own.get("fs")
        if inner is None:
            break
        files = inner
    protocols = [files.protocol] if isinstance(files.protocol, str) else files.protocol
    root = files._strip_protocol(root)
    if "zip" in protocols:
        return _named(file_identity(files.zip.filename or "") | {id(files)}, f"{root}/{path}")
    return _folder_place(root, path) if "file" in protocols else _url_place(protocols, root, path)


def _obstore_place(store: Any, path: str) -> Place:
    protocol = type(store).__name__.removesuffix("Store").lower()
    if protocol == "local":
        return _folder_place(store.prefix or os.sep, path)
    if protocol == "memory":
        return _named(frozenset({id(store)}), path)
    config = getattr(store, "config", {})
    bucket = config.get("bucket") or config.get("container_name") or getattr(store, "url", "")
    return _url_place([protocol], f"{bucket}/{getattr(store, 'prefix', None) or ''}", path)


def zarr_place(array: Any) -> Place:
    store, path = array.store, array.path
    while is_a(store, "zarr.storage", "WrapperStore"):
        store = store._store
    if hasattr(store, "fs"):
        return _fsspec_place(store.fs, store.path, path)
    if is_a(store, "zarr.storage", "ObjectStore"):
        return _obstore_place(store.store, path)
    if is_a(store, "zarr.storage", "ZipStore"):
        return _named(file_identity(store.path), path)
    if is_a(store, "zarr.storage", "LocalStore"):
        return _folder_place(store.root, path)
    if is_a(store, "zarr.storage", "DirectoryStore"):  # Zarr 2
        return _folder_place(store.path, path)
    # A read-only view of a store in memory is another store over the same dictionary.
    home: set[Hashable] = {id(getattr(store, "_store_dict", getattr(store, "_mutable_mapping", store)))}
    if type(store).__str__ is not object.__str__:
        home.add(str(store))
    return _named(frozenset(home), path)
