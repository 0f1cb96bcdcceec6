"""Rewrites Dynamo's graph before Inductor compiles it.

Each module in `rules` matches some operations, and offers forms that compute the same.
What a rule assumes is proven anew in each graph, and never read from a tensor.
"""
