"""Tries rules on a graph, and keeps the matches that can be moved to one place."""

import importlib
import logging
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

from torch.fx import Node

from .conditions import NoMatch, require
from .match import Match
from .nodes import get_argument, is_tensor, name_of, stream_of
from .shapes import read_number
from .writes import Writes

CHANGES_MODE = re.compile("autocast|grad_enabled|inference_mode")
SYNCHRONIZES = re.compile(r"^(streams\.|wait_|synchronize)")
# A fake tensor shows what the last of these left, even to the nodes before it.
CHANGES_METADATA = (
    *("as_strided_", "detach_", "resize_", "resize_as_", "set_", "squeeze_"),
    *("swapaxes_", "swapdims_", "t_", "transpose_", "unsqueeze_"),
)

log = logging.getLogger("kernelopt")


def find_matches(writes: Writes, rules: Iterable[str]) -> Iterator[Match]:
    """Yield the matches of these rules. This changes nothing, and adds no guard."""
    if stale := [it for it in writes.nodes if name_of(it) in CHANGES_METADATA]:
        log.debug("no rule is tried, since %s changes a tensor's metadata", stale[0])
        return
    if any(map(_differentiates_again, writes.nodes)):
        log.debug("no rule is tried, since fused kernels have no second derivative")
        return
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


def _differentiates_again(node: Node) -> bool:
    """Tell whether it is a traced `autograd.grad` whose result has a gradient too."""
    return name_of(node) == "grad" and bool(get_argument(node, 4, "create_graph"))


def _require_movable(writes: Writes, match: Match) -> None:
    """A form runs where the first output was, so it must find the same values there."""
    require(all(map(is_tensor, match.inputs)), "an input is not an ordinary tensor")
    require(all("out" not in it.kwargs for it in match.nodes), "it fills a tensor")
    for size in match.sizes:
        require(read_number(size), "an input is empty")
    position = writes.order.__getitem__
    is_ready = all(position(node) < position(match.output) for node in match.inputs)
    require(is_ready, "an input is computed after its first output")
    span = writes.nodes[min(map(position, match.nodes)) : position(match.outputs[-1])]
    changes = any(CHANGES_MODE.search(name_of(node)) for node in span)
    require(not changes, "autocast or autograd is switched within it")
    waits = any(SYNCHRONIZES.search(str(node.target)) for node in span)
    require(not waits and len({*map(stream_of, match.nodes)}) == 1, "it spans streams")
    for node in match.nodes:
        earlier, later = sorted((node, match.output), key=position)
        for tensor in filter(is_tensor, node.all_input_nodes):
            since = tensor if tensor in match.nodes else earlier
            writers = writes.find_between(tensor, since, later)
            require(set(writers) <= set(match.nodes), "a tensor changes within it")
