from hypothesis import settings


def examples(count):
    """The same examples in every run, with no time limit that a busy machine could exceed."""
    return settings(settings.get_profile("ci"), max_examples=count)
