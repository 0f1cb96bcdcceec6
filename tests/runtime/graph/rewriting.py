"""Applies every rule to what Dynamo traces, and runs the result uncompiled."""

import torch

from kernelopt.engine.worker.graph.tap import RULES
from kernelopt.runtime.graph.attention.fused import find_attention
from kernelopt.runtime.graph.find import find_matches
from kernelopt.runtime.graph.splice import Splicer
from kernelopt.runtime.graph.writes import Writes


class Rewritten:
    """`found` lists each match as its rule, its proven pattern and its copies of each head."""

    def __init__(self, function, *, form=0, dynamic=False, rules=RULES):
        self.found, self.graphs, self._form, self._rules = [], [], form, rules
        torch.compiler.reset()
        self._compiled = torch.compile(function, backend=self.rewrite, dynamic=dynamic)

    def __call__(self, *args, **kwargs):
        return self._compiled(*args, **kwargs)

    def rewrite(self, module, _):
        writes = Writes(module.graph)
        splicer = Splicer(module.graph, writes)
        matches = find_matches(writes, self._rules)
        for match in sorted(matches, key=lambda it: writes.order[it.output]):
            if splicer.splice(match, match.forms[self._form]) and find_attention(match):
                rule = match.rule.replace("attention", "").strip("-")
                self.found.append((rule, match.attention.pattern, match.attention.key.copies))
        module.graph.lint()
        module.recompile()
        self.graphs.append(module.graph)
        return module
