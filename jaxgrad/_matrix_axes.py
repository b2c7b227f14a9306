"""The argument `matrix_axes`, which says of each kernel which axes are its inputs and which its outputs."""

from typing import Any

import jax
import numpy as np

from jaxgrad._params import PyTree

MatrixAxes = tuple[tuple[int, ...], tuple[int, ...]]
"""Those of the inputs, and those of the outputs. Any others are a stack."""


def _is_side(side: Any) -> bool:
    return isinstance(side, int) or (isinstance(side, tuple | list) and all(isinstance(x, int) for x in side))


def _is_entry(node: Any) -> bool:
    return node is None or (isinstance(node, tuple) and len(node) == 2 and all(map(_is_side, node)))


def numbered(matrix_axes: PyTree) -> tuple[list[MatrixAxes | None], PyTree]:
    """The different entries, and the tree with each one's number in its place."""
    entries: list[MatrixAxes | None] = []

    def number(path: Any, node: Any) -> int:
        if not _is_entry(node):
            where = jax.tree_util.keystr(path)
            raise TypeError(f"matrix_axes{where} must be (input axes, output axes) or None, got {node!r}")
        axes = None
        if node is not None:
            inputs, outputs = (tuple(np.atleast_1d(side).tolist()) for side in node)
            axes = inputs, outputs
        if axes not in entries:
            entries.append(axes)
        return entries.index(axes)

    return entries, jax.tree.map_with_path(number, matrix_axes, is_leaf=_is_entry)


def check_axes(axes: MatrixAxes, shape: tuple[int, ...], where: str) -> None:
    used = axes[0] + axes[1]
    is_in_range = all(-len(shape) <= axis < len(shape) for axis in used)
    if not (all(axes) and is_in_range and len({axis % len(shape) for axis in used}) == len(used)):
        raise ValueError(
            f"matrix_axes has {axes} for {where}, which are not different axes of its shape {shape}"
        )
