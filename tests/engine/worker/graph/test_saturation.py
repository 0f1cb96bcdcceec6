import torch

from kernelopt.engine.worker.graph.attention import SATURATING
from kernelopt.engine.worker.measure.inputs import draw
from kernelopt.engine.worker.measure.inputs.storage import Input


def test_the_saturating_sets_are_those_on_which_most_rows_are_one_hot():
    inputs = [Input(name, torch.randn(32, 64, 128)) for name in "qk"]

    def share_of_one_hot_rows(distribution):
        draw.draw(inputs, distribution, seed=0)
        query, key = (it.shaped().double() for it in inputs)
        return ((query @ key.mT / 128**0.5).softmax(-1).amax(-1) > 0.99).double().mean()

    assert {it.name for it in draw.HARD if share_of_one_hot_rows(it) > 0.5} == set(SATURATING)
