"""Nests of tuples, lists and dicts, as a program's arguments and results may be."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np


def flatten(tree: Any, leaves: list[Any]) -> Hashable:
    """Add a nest's leaves to `leaves`, and return its structure."""
    if isinstance(tree, dict):
        return dict, tuple(tree), tuple([flatten(each, leaves) for each in tree.values()])
    if isinstance(tree, tuple) or (isinstance(tree, list) and not _is_numbers(tree)):
        return type(tree), None, tuple([flatten(each, leaves) for each in tree])
    leaves.append(tree)
    return None


def unflatten(structure: Any, leaves: Iterator[Any]) -> Any:
    """Build the nest again, from the leaves in order."""
    if structure is None:
        return next(leaves)
    kind, keys, branches = structure
    items = [unflatten(each, leaves) for each in branches]
    if kind is dict:
        return dict(zip(keys, items, strict=True))
    return getattr(kind, "_make", kind)(tuple(items))


def flatten_like(structure: Any, tree: Any, leaves: list[Any]) -> bool:
    """Add the leaves of a nest that should have this structure, and say whether it has.

    Dicts may have their keys in another order, and a list may stand for a tuple.
    """
    if structure is None:
        leaves.append(tree)
        return not isinstance(tree, dict | tuple)
    kind, keys, branches = structure
    if kind is dict:
        if not isinstance(tree, dict) or tree.keys() != set(keys):
            return False
        tree = [tree[key] for key in keys]
    if not isinstance(tree, tuple | list) or len(tree) != len(branches):
        return False
    return all(flatten_like(*pair, leaves) for pair in zip(branches, tree, strict=True))


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    """Return a nest with `function` of each leaf."""
    leaves: list[Any] = []
    structure = flatten(tree, leaves)
    return unflatten(structure, map(function, leaves))


def _is_numbers(items: list[Any]) -> bool:
    """Say whether a list is an array written out."""
    # torch.compile traces this, and PyTorch 2.11 cannot trace `bool` of a list.
    return len(items) > 0 and all(
        _is_numbers(each) if isinstance(each, list) else isinstance(each, _NUMBER) for each in items
    )


_NUMBER = (int, float, complex, np.number, np.bool_)
