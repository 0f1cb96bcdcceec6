"""A candidate that is the reference itself."""

from candidate import Candidate


class SameMatmul(Candidate):
    def forward(self, x, y):
        return x @ y
