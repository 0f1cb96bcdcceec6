"""Tries rules on a graph, and keeps the matches that can be moved to one place."""

import importlib
import logging
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

from .conditions import NoMatch, require
from .match import Match
from .nodes import is_tensor, name_of
from .shapes import read_number
from .writes import Writes

CHANGES_MODE = re.compile("autocast|grad_enabled|inference_mode")

log = logging.getLogger("kernelopt")


def find_matches(writes: Writes, rules: Iterable[str]) -> Iterator[Match]:
    """Yield the matches of these rules. This changes nothing, and adds no guard."""
    for rule in rules:
        module = importlib.import_module(
            f".rules.{rule.replace('-', '_')}", __package__
        )
        for node in writes.nodes:
            try:
                if match := module.match(writes, node):
                    _require_movable(writes, match)
                    yield replace(match, rule=rule)
            except NoMatch as reason:
                log.debug("%s skipped %s: %s", rule, node, reason)


def _require_movable(writes: Writes, match: Match) -> None:
    """A form runs where the first output was, so it must find the same values there."""
    for size in match.sizes:
        require(read_number(size), "an input is empty")
    position = writes.order.__getitem__
    is_ready = all(position(node) < position(match.output) for node in match.inputs)
    require(is_ready, "an input is computed after its first output")
    span = writes.nodes[min(map(position, match.nodes)) : position(match.outputs[-1])]
    changes = any(CHANGES_MODE.search(name_of(node)) for node in span)
    require(not changes, "autocast or autograd is switched within it")
    for node in match.nodes:
        earlier, later = sorted((node, match.output), key=position)
        for tensor in filter(is_tensor, node.all_input_nodes):
            since = tensor if tensor in match.nodes else earlier
            writers = writes.find_between(tensor, since, later)
            require(set(writers) <= set(match.nodes), "a tensor changes within it")
