import pytest

from kernelopt.engine.worker.recording.graphs import find_difference
from kernelopt.engine.worker.recording.models import GraphLaunch

NORM, MM = GraphLaunch("norm", "guard", "code"), GraphLaunch("mm", "layouts", "")
PARTITIONED = [GraphLaunch("norm", "other buffers", "code"), GraphLaunch("mm", "no layouts", "")]
IN_BF16 = GraphLaunch("norm", "bf16 guard", "bf16 code")


@pytest.mark.parametrize(
    "anywhere, in_the_call, by_code, differs",
    [
        ([NORM, MM, IN_BF16], [NORM], False, False),
        ([NORM, MM, IN_BF16], [IN_BF16], False, True),
        ([NORM], [NORM], False, True),
        (PARTITIONED, PARTITIONED, False, True),
        (PARTITIONED, PARTITIONED, True, False),
        ([IN_BF16, MM], [], True, True),
    ],
)
def test_the_searched_launches_must_be_the_commands(anywhere, in_the_call, by_code, differs):
    assert bool(find_difference([NORM, MM], anywhere, in_the_call, by_code=by_code)) == differs
