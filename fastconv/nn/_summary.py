"""The table of a network's layers."""

from __future__ import annotations

from typing import NamedTuple

from fastconv.nn._layer import Shape


class LayerSummary(NamedTuple):
    name: str
    shape: Shape  # of the output
    parameters: int
    neurons: int
    connections: int  # a bias counts as one


class Summary(tuple[LayerSummary, ...]):
    """One row for each layer. Prints as a table."""

    @property
    def parameters(self) -> int:
        return sum(row.parameters for row in self)

    @property
    def neurons(self) -> int:
        return sum(row.neurons for row in self)

    @property
    def connections(self) -> int:
        return sum(row.connections for row in self)

    def __repr__(self) -> str:
        rows = [*self, LayerSummary("Total", (), self.parameters, self.neurons, self.connections)]
        table = [["Layer", "Output", "Parameters", "Neurons", "Connections"]]
        table += [
            [name, "x".join(map(str, shape)), *(f"{n:,}" for n in counts)] for name, shape, *counts in rows
        ]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        return "\n".join(
            "  ".join(
                f"{cell:{side}{width}}" for cell, side, width in zip(line, "<<>>>", widths, strict=True)
            )
            for line in table
        )
