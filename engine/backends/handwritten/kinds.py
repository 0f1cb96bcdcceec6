"""The engine's adapter for each kind of hand-written kernel."""

from kernelopt.engine.backends.handwritten.adapter import Adapter
from kernelopt.engine.backends.handwritten.helion.adapter import HelionAdapter
from kernelopt.engine.backends.handwritten.triton import TritonAdapter
from kernelopt.engine.core.types import Kind

ADAPTERS: dict[Kind, Adapter] = {"triton": TritonAdapter(), "helion": HelionAdapter()}
