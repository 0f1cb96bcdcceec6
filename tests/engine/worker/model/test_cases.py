from types import SimpleNamespace

import torch

from kernelopt.engine.worker.model.cases import Case, State


def test_a_counter_in_an_attributes_object_is_rewound():
    module, length = torch.nn.Module(), torch.tensor(5)
    module.cache = SimpleNamespace(layers=[SimpleNamespace(length=length)])
    state = State(module)
    state.fresh(state.learn(Case((), {}), lambda _: length.add_(1)))
    assert length == 5
