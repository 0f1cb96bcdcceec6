"""Each module here is a rule, whose `match(writes, node)` is tried on every node.

It returns the `Match` that ends at that node. It returns None where the node is not its
concern, and raises `NoMatch` with a reason where it nearly is.
"""
