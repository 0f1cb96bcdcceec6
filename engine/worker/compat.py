"""Plain names for the private parts of torch that the worker uses, in torch 2.11 to 2.16.

No other module names such a part, so a new torch release can break only this one. Dynamo and
Inductor are imported on first use: they are slow to import, and they import Triton, which must
wait until `TRITON_INTERPRET` is set. Each lookup returns torch's own object, so that a patch to it
takes effect.
"""
