"""The four gates turn measurements into verdicts. They are pure functions, and import no torch.

They are `static` (1), `correctness` (2), `model` (3) and `performance` (4). A refusal's text is
also what the agents read when they repair a draft.
"""
