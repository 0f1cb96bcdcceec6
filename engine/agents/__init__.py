"""Five language-model agents that go on from the best result without one. The gates decide."""
