"""Compiling each program once, however many checks ask for it.

A program is known by the text that XLA is given, so an edit costs only what it has changed, and nothing can
be stale.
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

_MOST = 1024
_recent: collections.OrderedDict[Hashable, Any] = collections.OrderedDict()


def remembered(key: Hashable, make: Callable[[], Made]) -> Made:
    """Return what `make` has given for this key. The least recently used is forgotten."""
    made = _recent.pop(key) if key in _recent else make()
    _recent[key] = made
    if len(_recent) > _MOST:
        _recent.popitem(last=False)
    return made


def by_content(fn: Function, options: dict[str, int | bool] | None = None) -> Function:
    """Return `jax.jit(fn)`, which shares its executables with every function that computes the same."""
    # An argument that is not used would be left out of the text, which would then not say which one it is.
    jitted = jax.jit(fn, compiler_options=options, keep_unused=True)
    own: dict[Hashable, Function] = {}

    def executable(arguments: tuple[PyTree, ...]) -> Function:
        traced = jitted.trace(*arguments)
        lowered = traced.lower()
        text = lowered.as_text()
        if not is_self_contained(text):
            return jitted
        trees = lowered.in_tree, lowered.out_tree, tuple(map(str, traced.jaxpr.in_avals))
        device = str(jax.config.jax_default_device)  # type: ignore[attr-defined]
        used = tuple(getattr(x, "sharding", None) for x in jax.tree.leaves(arguments))
        key = hashlib.sha256(text.encode()).digest(), trees, used, device, str(options)
        return remembered(key, lowered.compile)

    def call(*arguments: PyTree) -> PyTree:
        leaves, tree = jax.tree.flatten(arguments)
        signature = tree, tuple((jax.typeof(x), getattr(x, "sharding", None)) for x in leaves)
        if signature not in own:
            own[signature] = executable(arguments)
        return own[signature](*arguments)

    return call
