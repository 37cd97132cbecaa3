"""Packed state: any nest of containers, tensors and objects, as plain data with its large tensors stored apart.

A value that is not plain data becomes a node: a dict that has the key `KIND`. docs/format.md lists the kinds.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from unified_ckpt.fragment import Key

KIND = "unified_ckpt.kind"


def is_node(value: Any) -> bool:
    return isinstance(value, dict) and KIND in value


def nodes(value: Any) -> Iterator[dict[str, Any]]:
    """Every node in a packed value, at any depth."""
    if is_node(value):
        yield value
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from nodes(item)


def mapped(value: Any, convert: Callable[[dict[str, Any]], Any]) -> Any:
    """A copy in which `convert` has replaced each node, innermost first."""
    if type(value) is dict:
        items = {key: mapped(item, convert) for key, item in value.items()}
        return convert(items) if KIND in items else items
    if type(value) in (list, tuple):
        return type(value)(mapped(item, convert) for item in value)
    return value


def as_data(value: Any) -> Any:
    """For readers that have no optimizer: objects become dicts of their parts, and stored tensors their `Key`."""

    def convert(node: dict[str, Any]) -> Any:
        if node[KIND] == "tensor":
            return Key(*node["key"])
        if "value" in node:
            return node["value"]
        return {name: part for name, part in node.items() if name != KIND}

    return mapped(value, convert)
