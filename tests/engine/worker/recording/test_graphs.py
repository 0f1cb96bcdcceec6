import pytest

from kernelopt.engine.worker.recording.graphs import find_difference
from kernelopt.engine.worker.recording.models import GraphLaunch

NORM, MM = GraphLaunch("norm", "guard"), GraphLaunch("mm", "layouts")
IN_BF16 = GraphLaunch("norm", "bf16 guard")


@pytest.mark.parametrize(
    "anywhere, in_the_call, differs",
    [
        ([NORM, MM, IN_BF16], [NORM], False),
        ([NORM, MM, IN_BF16], [IN_BF16], True),
        ([NORM], [NORM], True),
        ([IN_BF16, MM], [], True),
    ],
)
def test_the_searched_launches_must_be_the_commands(anywhere, in_the_call, differs):
    assert bool(find_difference([NORM, MM], anywhere, in_the_call)) == differs
