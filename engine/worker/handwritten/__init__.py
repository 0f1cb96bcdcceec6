"""Records the calls that launch hand-written kernels, and replays them with and without edits."""
