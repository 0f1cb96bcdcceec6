"""The intermediate representation: a stage stores values, which are indexed by loop axes."""

from kernelopt.engine.codegen.ir.errors import Unsupported, require
from kernelopt.engine.codegen.ir.index import Axis, Index
from kernelopt.engine.codegen.ir.stage import Stage, Store
from kernelopt.engine.codegen.ir.tiling import Dim, Layout, Tiling

__all__ = ["Axis", "Dim", "Index", "Layout", "Stage", "Store", "Tiling", "Unsupported", "require"]
