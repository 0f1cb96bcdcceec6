"""Records, replays and tunes `@helion.kernel` functions. Each is its own launching function."""
