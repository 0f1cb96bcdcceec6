"""An edit of a Helion kernel as text: one `helion.Config(…)`."""

import ast
import re

from kernelopt.engine.agents import code as python
from kernelopt.engine.agents.subject import NAME, Task
from kernelopt.engine.backends.handwritten.edits.splices import parse
from kernelopt.engine.backends.handwritten.helion.search import details_of
from kernelopt.engine.backends.handwritten.site import CaseSubject
from kernelopt.engine.core import syntax
from kernelopt.engine.core.recording import Edit
from kernelopt.engine.gates.verdicts import Refusal
from kernelopt.engine.report.text import shorten

MAX_SOURCE_LENGTH = 4000

# Helion has others too, of which one names a file.
_KEY = re.compile(
    r"block_sizes|loop_orders|flatten_loops|l2_groupings|reduction_loops|static_ranges|indexing"
    r"|range_(unroll_factors|warp_specializes|num_stages|multi_buffers|flattens)|pid_type|maxnreg"
    r"|load_eviction_policies|(load|store)_cache_modifiers|num_(warps|stages|sm_multiplier)"
)
_WORD = re.compile(r"[\w.]{0,40}", re.ASCII)


class HelionSubject(CaseSubject):
    def task(self) -> Task:
        case, details = self._site.case, details_of(self._site.case)
        parts = [f"The call is {case}. Its author's config is {_render(details.config)}."]
        kernel = syntax.find_function(parse(self._site.source), case.launch.kernel)
        if kernel and case.launch.path == case.call.path:
            parts += ["The kernel:", shorten(ast.unparse(kernel), MAX_SOURCE_LENGTH)]
        for job in self._site.compile_jobs(self.start)[:1]:
            generated = re.sub(r"(?m)^\s*(#.*|(from|import) .*)?\n", "", job.source or "")
            parts += ["What Helion makes of it under #0:", shorten(generated, MAX_SOURCE_LENGTH)]
        code = _render(self.start.settings if self._start else details.config)
        contract, nbytes = "\n".join(parts), case.call.nbytes
        return Task("helion", details.family, contract, code, self.start_ms, bytes_moved=nbytes)

    def build(self, code: str, description: str) -> Edit:
        match python.parse(code).body:
            case [ast.Expr(value=ast.Call(args=[]) as call)] if "Config" in ast.unparse(call.func):
                return Edit(NAME, description, dict(map(_setting, call.keywords)))
        raise Refusal("allowlist", "the code must be one `helion.Config(…)`, and nothing else")


def _render(config: dict[str, object]) -> str:
    words = (f"{key}={value!r}" for key, value in config.items() if _KEY.fullmatch(key))
    return f"helion.Config({', '.join(words)})"


def _setting(keyword: ast.keyword) -> tuple[str, object]:
    def value(node: ast.expr) -> object:
        if isinstance(node, (ast.List, ast.Tuple)):
            return [value(item) for item in node.elts]
        if not _WORD.fullmatch(str(plain := python.read_literal(node))):
            raise ValueError("it is not a value of a config")
        return plain

    try:
        if not keyword.arg or not _KEY.fullmatch(keyword.arg):
            raise ValueError("this key may not be set")
        return keyword.arg, value(keyword.value)
    except ValueError as error:
        raise python.refuse(keyword, error) from None
