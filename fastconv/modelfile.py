"""Model files: one .npz, with a format version and no pickle.

The archive holds `format_version`, `model` (JSON text describing the object tree) and the arrays that the
JSON refers to. Only the classes in `_CLASSES` are ever built, so opening a file runs none of its content.

For another class to take part, add its public import path to `_CLASSES`. Its state is the dict that
`__getstate__` returns (by default its attributes), restored through `__setstate__` if it has one. A state may
hold None, numbers, strings, lists, tuples, dicts, NumPy arrays, scalars and dtypes, and other listed classes.
The paths and the keys of each state are the file format: to change one, raise `FORMAT_VERSION`, keep reading
the older form, and add a file of the new version to tests/learn/models.
"""

import inspect
import json
import pkgutil
import zipfile
from collections.abc import Callable
from typing import Any

import numpy as np

from fastconv._io.files import FileFormatError, StrPath, atomic_write, parsing, read_npz_array

__all__ = ["FORMAT_VERSION", "load", "save"]

FORMAT_VERSION = 1

_BANK = "fastconv.FilterBank"
_CLASSES = (
    _BANK,
    "fastconv.learn.CalibratedRidgeClassifier",
    "fastconv.learn.ConvFeatures",
    "fastconv.learn.RidgeRegressor",
    "fastconv.learn.presets.WeightedPipeline",
    "fastconv.learn.SoftmaxClassifier",
    "fastconv.learn.SparseAutoencoder",
    "fastconv.learn.StackedAutoencoderClassifier",
    "fastconv.learn.ZCA",
    "fastconv.nn.Activation",
    "fastconv.nn.AvgPool2d",
    "fastconv.nn.Conv2d",
    "fastconv.nn.Dense",
    "fastconv.nn.Dropout",
    "fastconv.nn.Flatten",
    "fastconv.nn.MaxPool2d",
    "fastconv.nn.ReLU",
    "fastconv.nn.ScaledTanh",
    "fastconv.nn.Sequential",
    "fastconv.nn.Sigmoid",
    "fastconv.nn.StochasticPool2d",
    "fastconv.nn.Subsample",
    "fastconv.nn.Tanh",
    "sklearn.decomposition.PCA",
    "sklearn.linear_model.LogisticRegression",
    "sklearn.linear_model.RidgeClassifier",
    "sklearn.pipeline.Pipeline",
    "sklearn.preprocessing.LabelBinarizer",
    "sklearn.preprocessing.StandardScaler",
    "sklearn.svm.LinearSVC",
)


def save(model: Any, path: StrPath) -> None:
    """Write `model` to exactly `path`. If anything fails, an earlier file there stays whole."""
    arrays: dict[str, Any] = {}
    description = json.dumps(_encode(model, arrays)).encode()
    arrays |= {"format_version": np.array(FORMAT_VERSION), "model": np.frombuffer(description, np.uint8)}
    with atomic_write(path) as stream, zipfile.ZipFile(stream, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def load(path: StrPath) -> Any:
    """Read a model that `save` wrote, in this or any earlier release."""
    with parsing(path, "model file"), zipfile.ZipFile(path) as archive:
        if "format_version.npy" not in archive.namelist():
            raise FileFormatError(path, "not a fastconv model: it has no format version")
        version = int(read_npz_array(path, archive, "format_version"))
        if version > FORMAT_VERSION:
            raise FileFormatError(
                path,
                f"saved in format version {version} by a newer fastconv; "
                f"this one reads up to version {FORMAT_VERSION}, so upgrade it",
            )
        description = json.loads(read_npz_array(path, archive, "model").tobytes())
        return _decode(description, lambda name: read_npz_array(path, archive, name))


def _encode(value: Any, arrays: dict[str, Any]) -> Any:
    """JSON for `value`. Anything that JSON lacks becomes {kind: content}; arrays go to `arrays`."""
    if isinstance(value, np.ndarray) and value.dtype.hasobject:  # labels from pandas, for one
        return {"objects": _encode(value.tolist(), arrays)}
    if isinstance(value, np.ndarray | np.generic):
        name = f"array_{len(arrays)}"
        arrays[name] = np.asarray(value)
        return {"array" if isinstance(value, np.ndarray) else "scalar": name}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list):
        return [_encode(item, arrays) for item in value]
    if isinstance(value, tuple):
        return {"tuple": _encode(list(value), arrays)}
    if isinstance(value, dict):
        return {"dict": [_encode(list(pair), arrays) for pair in value.items()]}
    if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
        return {"dtype": np.dtype(value).str}
    if isinstance(value, np.random.RandomState):
        return {"random_state": _encode(value.get_state(), arrays)}
    name = _listed_name(type(value))
    return {"object": [name, _encode(_state_of(name, value), arrays)]}


def _decode(node: Any, read_array: Callable[[str], np.ndarray]) -> Any:
    if isinstance(node, list):
        return [_decode(item, read_array) for item in node]
    if not isinstance(node, dict):
        return node
    builders: dict[str, Callable[[Any], Any]] = {
        "array": read_array,
        "scalar": lambda name: read_array(name)[()],
        "objects": lambda items: np.array(items, dtype=object),
        "tuple": tuple,
        "dict": dict,
        "dtype": np.dtype,
        "random_state": _random_state,
        "object": lambda content: _build(*content),
    }
    ((kind, content),) = node.items()
    return builders[kind](_decode(content, read_array))


def _random_state(state: tuple) -> np.random.RandomState:
    generator = np.random.RandomState()
    generator.set_state(state)
    return generator


def _listed_name(cls: type) -> str:
    for name in _CLASSES:
        # Comparing names first imports nothing that the model does not use.
        if name.endswith(f".{cls.__name__}") and pkgutil.resolve_name(name) is cls:
            return name
    raise TypeError(
        f"cannot save a {cls.__module__}.{cls.__qualname__}: model files hold only arrays, plain values and "
        + ", ".join(name.rpartition(".")[2] for name in _CLASSES)
    )


def _is_estimator(cls: type) -> bool:
    return any(base.__module__ == "sklearn.base" for base in cls.__mro__)


def _state_of(name: str, value: Any) -> dict[str, Any]:
    if name == _BANK:  # prepared filters depend on the processor, so only their source is kept
        return {"weight": value.weight, "bias": value.bias, **value.options}
    return vars(value) if _is_estimator(type(value)) else value.__getstate__()


def _build(name: str, state: dict[str, Any]) -> Any:
    if name not in _CLASSES:
        raise ValueError(f"it holds a {name}, which this release of fastconv does not load")
    cls = pkgutil.resolve_name(name)
    if name == _BANK:
        return cls(**state)
    if _is_estimator(cls):
        # Through the constructor, so that parameters added since the file was saved get their defaults.
        accepted = inspect.signature(cls).parameters
        value = cls(**{key: item for key, item in state.items() if key in accepted})
    else:
        value = cls.__new__(cls)
        if hasattr(value, "__setstate__"):
            value.__setstate__(state)
            return value
    vars(value).update(state)
    return value
