import pytest

from kernelopt.engine.core.plan import Step
from kernelopt.engine.core.protocol import Compile, KernelJob
from kernelopt.engine.worker.compile import compiler


@pytest.mark.parametrize("other, is_straggler", [("matmul", True), ("pack_weights", False)])
def test_only_its_own_other_configs_make_a_kernel_a_straggler(other, is_straggler):
    slow, quick = (KernelJob(Step(name, (), {}, ("1", "1", "1"), {})) for name in ("matmul", other))
    request = Compile((slow, quick), 90, 60.0, drop_stragglers=True)
    assert (compiler._time_limit(request, slow, {other: [0.2]}) < 60) == is_straggler
