"""The backend that rewrites a model's graph, whose sites are the matches of rules."""
