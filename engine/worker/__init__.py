"""The worker is the process that runs user code and candidates, under the user's own Python.

`boot` starts it, `server` reads the engine's requests, and `session` answers them. The worker only
measures: the engine's gates draw the conclusions.
"""
