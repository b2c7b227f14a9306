"""Compiling each program once, however many checks ask for it.

A program is known by the text that XLA is given, so an edit costs only what it has changed, and nothing can
be stale. The cache is bounded by the size of its programs. Each takes memory, and some of the 65,530 memory
maps that Linux allows a process, and a process that has used those up crashes.
"""

import collections
import hashlib
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax

from jaxgrad._params import PyTree
from jaxgrad.parity._jax_internals import is_self_contained

Made = TypeVar("Made")
Function = Callable[..., PyTree]

_MOST_OPERATIONS = 20_000
"""What the cache may hold, which is nearly twice what a check of ResNet-18 compiles."""
_OVERHEAD = 50
"""A program takes memory and memory maps even if it is tiny: about as much as so many operations do."""
_MOST_CONSTANT_BYTES = 1 << 14
"""An executable has a copy of its constants, such as weights that a port closes over."""


class _Cache:
    """The programs that were used last, up to a total size."""

    def __init__(self) -> None:
        self._entries: collections.OrderedDict[Hashable, tuple[Any, int]] = collections.OrderedDict()
        self._total = 0

    def get(self, key: Hashable, make: Callable[[], Made], operations: int) -> Made:
        if key not in self._entries:
            self._entries[key] = make(), operations + _OVERHEAD
            self._total += operations + _OVERHEAD
        self._entries.move_to_end(key)
        made, _ = self._entries[key]
        while self._total > _MOST_OPERATIONS:
            _, (_, size) = self._entries.popitem(last=False)
            self._total -= size
        return made


remembered = _Cache().get
"""`remembered(key, make, operations)` returns what `make` has given for this key, if that is still known."""


def by_content(fn: Function, options: dict[str, int | bool] | None = None) -> Function:
    """Return `jax.jit(fn)`, which shares its executables with every function that computes the same."""
    # An argument that is not used would be left out of the text, which would then not say which one it is.
    jitted = jax.jit(fn, compiler_options=options, keep_unused=True)
    own: dict[Hashable, Function] = {}

    def executable(arguments: tuple[PyTree, ...]) -> Function:
        traced = jitted.trace(*arguments)
        lowered = traced.lower()
        text = lowered.as_text()
        constant_bytes = sum(getattr(x, "nbytes", 0) for x in traced.jaxpr.consts)
        if constant_bytes > _MOST_CONSTANT_BYTES or not is_self_contained(text):
            return jitted
        trees = lowered.in_tree, lowered.out_tree, tuple(map(str, traced.jaxpr.in_avals))
        device = str(jax.config.jax_default_device)  # type: ignore[attr-defined]
        used = tuple(getattr(x, "sharding", None) for x in jax.tree.leaves(arguments))
        key = hashlib.sha256(text.encode()).digest(), trees, used, device, str(options)
        return remembered(key, lowered.compile, operations=text.count("\n"))

    def call(*arguments: PyTree) -> PyTree:
        leaves, tree = jax.tree.flatten(arguments)
        signature = tree, tuple((jax.typeof(x), getattr(x, "sharding", None)) for x in leaves)
        if signature not in own:
            own[signature] = executable(arguments)
        return own[signature](*arguments)

    return call
