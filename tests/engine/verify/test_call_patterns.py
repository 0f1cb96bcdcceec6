import pytest

from kernelopt.engine.verify import Submission
from tests.engine.verify.bench import explain

pytestmark = pytest.mark.xdist_group("call patterns")

FILE = """\
from call_patterns import {name} as Model

get_inputs, get_init_inputs = Model.inputs, list

class ModelNew(Model):
    wrong = {wrong}
"""


@pytest.mark.parametrize(
    "name",
    [
        "InsideADataclass",
        "APlainNumber",
        "AConstantBuffer",
        "ABlankMask",
        "TokensWithoutPadding",
        "ALimitedDomain",
    ],
)
@pytest.mark.parametrize("wrong, status", [(False, "passed"), (True, "failed")])
def test_a_fault_cannot_hide_behind(bench, name, wrong, status):
    file = bench.folder / f"{name}_{wrong}.py"
    file.write_text(FILE.format(name=name, wrong=wrong))
    result = bench.run(Submission(file, file))
    assert result.gates[1].status == status, explain(result)
