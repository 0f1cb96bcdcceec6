"""Sources of candidates. They only suggest: the gates decide."""

from kernelopt.engine.propose import configs, regenerate
from kernelopt.engine.study import Proposer

# Configs come first because they are quick, and again last to tune what the others wrote.
PROPOSERS: tuple[Proposer, ...] = (configs.propose, regenerate.propose, configs.propose)
