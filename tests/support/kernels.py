"""Recorded launches of hand-written kernels as sites, for tests that bring their own edits."""

from kernelopt.engine.backends.handwritten.backend import LANGUAGES, HandwrittenBackend
from kernelopt.engine.core.types import Settings, Target
from kernelopt.engine.pipeline import Pipeline
from kernelopt.engine.search.context import SearchContext
from kernelopt.engine.search.evaluator import Evaluator
from kernelopt.engine.search.tuner import Tuner
from kernelopt.engine.store.checkout import Checkout
from kernelopt.engine.store.journal import Journal


class Recorded:
    def __init__(self, workspace, commands):
        self.workspace, self.commands = workspace, commands
        self.journal = Journal(workspace.private / "journal.jsonl")

    def site(self, case, source=None):
        """`source` stands in for the text of the case's file."""
        launch, checkout = case.launch, Checkout(self.workspace.root)
        target = Target(launch.kernel, launch.path, launch.kind)
        shared = (self.workspace, Settings(), self.journal, target)
        context = SearchContext(*shared, self.commands.pool, self.commands.environment)
        if source is not None:
            checkout = checkout.patched({case.call.path: source.encode()})
        return LANGUAGES[launch.kind].site(case, context, checkout)

    def optimize(self, target, settings=None):
        checkout = Checkout(self.workspace.root)
        shared = (self.workspace, settings or Settings(), self.journal, target, checkout)
        return Pipeline(HandwrittenBackend(*shared, self.commands)).run().result


def tuner_of(site):
    return Tuner(site, Evaluator(site.context), 300)


def screen(site, edit):
    [(_, trial)] = Evaluator(site.context).screen(site, [edit])
    return trial


def examine(site, edit):
    return Evaluator(site.context).examine(site, edit)
