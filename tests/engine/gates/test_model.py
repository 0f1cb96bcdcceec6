from kernelopt.engine.core.recording import Rehearsal
from kernelopt.engine.core.types import Verdict
from kernelopt.engine.gates import model


def test_every_replacement_has_to_launch_in_the_command_itself():
    passed, seen = Verdict("model", "passed", ""), Rehearsal({"norm": 3, "gelu": 0})
    assert model.judge_rehearsal(seen, ["norm"], passed).passed
    for missing in ("gelu", "softmax"):
        assert model.judge_rehearsal(seen, ["norm", missing], passed).rule == "launch"
