"""What a command understood of its input, in words."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from fastconv.cli._text import counted, say
from fastconv.datasets import Dataset
from fastconv.datasets.labels import examples
from fastconv.datasets.lazy import StoredImages


def default_target_names(count: int) -> list[str]:
    return ["value"] if count == 1 else [f"value_{index + 1}" for index in range(count)]


def passed_over(sets: Sequence[Dataset]) -> Iterator[str]:
    """A line for each reason for which files were left out, with the folders that they are in."""
    groups = defaultdict(list)
    for path, reason in dict.fromkeys(pair for data in sets for pair in data.passed_over):
        groups[reason].append(path)
    for reason, paths in groups.items():
        folders = Counter(map(os.path.dirname, paths)).most_common()
        places = examples([f"{count:,} in {folder or '.'}" for folder, count in folders], 8)
        detail = examples(paths) if len(paths) <= 3 else f"{places}; such as {os.path.basename(paths[0])}"
        yield f"Passed over {counted(len(paths), 'file')}, {reason}: {detail}"


def describe(train: Dataset, test: Dataset, held_out: bool, target_names: list[str] | None) -> None:
    """Print the splits, the images' form, and each class's count or each target's range."""
    assert train.labels is not None and test.labels is not None
    say(f"Train: {counted(len(train), 'image')} from {train.source}")
    if len(test):
        origin = "held out at random" if held_out else f"from {test.source}"
        say(f"Test: {counted(len(test), 'image')} {origin}")
    say(f"Images: {_form(train)}")
    if target_names:
        columns = train.labels.reshape(len(train), -1).T
        rows = [
            [name, *(f"{x:.5g}" for x in (v.min(), v.mean(), v.max()))]
            for name, v in zip(target_names, columns, strict=True)
        ]
        print_table(["Target", "Least", "Mean", "Most"], rows)
        return
    counts = [Counter(labels.astype(str).tolist()) for labels in (train.labels, test.labels)]
    names = dict.fromkeys([*train.classes.astype(str), *sorted(counts[1])])
    print_table(
        ["Class", "Train", "Test"], [[name, *(f"{count[name]:,}" for count in counts)] for name in names]
    )
    if unknown := [name for name in names if not counts[0][name]]:
        say(
            f"No training image is of class {examples(unknown, 10)}, so those test images will count as wrong"
        )


def _form(data: Dataset) -> str:
    height, width, channels = data.image_shape
    kind = {1: "grey", 3: "3 channels"}.get(channels, f"{channels} bands")
    text = f"{height}x{width}, {kind}, {data.items[:1].dtype}"
    if isinstance(data.items, StoredImages):
        store = data.items.store
        if len(store.form.types) > 1:
            text += f" (the files mix {' and '.join(sorted(map(str, store.form.types)))})"
        if store.with_no_data:
            text += f"; no-data pixels in {counted(store.with_no_data, 'image')}"
    return text


def print_table(header: list[str], rows: list[list[str]]) -> None:
    """Names to the left, and figures to the right."""
    first, *others = np.char.str_len(np.array([header, *rows])).max(axis=0)
    for name, *figures in (header, *rows):
        cells = [figure.rjust(width) for figure, width in zip(figures, others, strict=True)]
        say("  " + "  ".join([name.ljust(min(first, 40)), *cells]))
