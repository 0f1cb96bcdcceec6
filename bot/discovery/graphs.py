"""Builds directed graphs, such as those of imports and of symbols, and searches them backwards."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

T = TypeVar("T")


def build_graph(start: Iterable[T], step: Callable[[T], Iterable[T]]) -> dict[T, set[T]]:
    """Return each node that steps reach from `start`, with the nodes that are one step from it."""
    graph: dict[T, set[T]] = {}
    pending = list(start)
    while pending:
        if (node := pending.pop()) not in graph:
            graph[node] = set(step(node))
            pending += graph[node]
    return graph


def find_leading_to(graph: Mapping[T, Iterable[T]], goals: Iterable[T]) -> set[T]:
    """Return the goals, and each node from which a path leads to one."""
    sources = defaultdict(list)
    for node, successors in graph.items():
        for successor in successors:
            sources[successor].append(node)
    return set(build_graph(goals, lambda node: sources[node]))
