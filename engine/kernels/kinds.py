"""The engine's adapter for each kind of hand-written kernel."""

from kernelopt.engine.kernels.adapter import Adapter
from kernelopt.engine.kernels.helion.adapter import HelionAdapter
from kernelopt.engine.kernels.triton import TritonAdapter
from kernelopt.engine.types import Kind

ADAPTERS: dict[Kind, Adapter] = {"triton": TritonAdapter(), "helion": HelionAdapter()}
