"""`tune(a, b, …)` in a draft: settings that the GPU chooses, at no cost in tokens."""

import math
import random
import re

from kernelopt.engine.gates.verdicts import Refusal

MAX_KNOBS = 8
MAX_VALUES = 8

Choice = tuple[int, ...]  # for each knob, the index of its value

_KNOB = re.compile(r"(?<![\w.])tune\(([^()]*)\)")


class Knobs:
    def __init__(self, code: str) -> None:
        self._code = code
        listed = [match[1].split(",") for match in _KNOB.finditer(code)]
        self._values = [[v.strip() for v in values if v.strip()] or [""] for values in listed]
        if len(listed) > MAX_KNOBS or any(len(v) > MAX_VALUES for v in self._values):
            raise Refusal("contract", f"use tune() at most {MAX_KNOBS} times, with as many values")
        self.first: Choice = (0,) * len(listed)

    def code_at(self, choice: Choice) -> str:
        chosen = (values[index] for values, index in zip(self._values, choice, strict=True))
        return _KNOB.sub(lambda _: next(chosen), self._code)

    def sample(self, count: int) -> list[Choice]:
        """Return all of a small space, or else the same sample in every run."""
        sizes = [len(values) for values in self._values]
        total = math.prod(sizes)
        return [
            tuple(number // math.prod(sizes[:axis]) % size for axis, size in enumerate(sizes))
            for number in random.Random(0).sample(range(total), min(count, total))
        ]

    def list_neighbors(self, choice: Choice) -> list[Choice]:
        """Return the choices that differ from this one in a single knob."""
        return [
            (*choice[:axis], index, *choice[axis + 1 :])
            for axis, values in enumerate(self._values)
            for index in range(len(values))
            if index != choice[axis]
        ]
