"""The four gates: they turn measurements into verdicts, and import no torch."""
