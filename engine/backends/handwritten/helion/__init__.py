"""The sites, search and pinned configs of `@helion.kernel` functions."""
