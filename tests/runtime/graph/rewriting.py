"""Applies every rule to what Dynamo traces, and runs the result uncompiled."""

import torch

from kernelopt.engine.worker.graph.tap import RULES
from kernelopt.runtime.graph.find import find_matches
from kernelopt.runtime.graph.splice import Splicer
from kernelopt.runtime.graph.writes import Writes


class Rewritten:
    """`found` lists each match as its rule, its proven pattern and its copies of each head."""

    def __init__(self, function, *, form=0, dynamic=False):
        self.found, self.graphs, self._form = [], [], form
        torch.compiler.reset()
        self._compiled = torch.compile(function, backend=self._rewrite, dynamic=dynamic)

    def __call__(self, *args, **kwargs):
        return self._compiled(*args, **kwargs)

    def _rewrite(self, module, _):
        writes = Writes(module.graph)
        splicer = Splicer(module.graph, writes)
        for match in sorted(find_matches(writes, RULES), key=lambda it: writes.order[it.output]):
            if splicer.splice(match, match.forms[self._form]) and match.attention:
                rule = match.rule.replace("attention", "").strip("-")
                self.found.append((rule, match.attention.pattern, match.attention.key.copies))
        module.graph.lint()
        module.recompile()
        self.graphs.append(module.graph)
        return module
