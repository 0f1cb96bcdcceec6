"""Five LLM agents continue from the best result found without them. The gates still decide."""
