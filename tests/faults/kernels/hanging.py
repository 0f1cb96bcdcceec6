from candidate import Candidate


class Add(Candidate):
    def forward(self, x, y):
        while True:
            pass
