"""A stage is the IR of one kernel: a set of stores, and the values that they need."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from kernelopt.engine.codegen.ir import values
from kernelopt.engine.codegen.ir.errors import require
from kernelopt.engine.codegen.ir.index import Axis, Index
from kernelopt.engine.codegen.ir.values import TRUE, Load, Reduce, Scan, Value

MAX_VALUES = 1200  # in one kernel: twice as many can take half a minute to compile
MAX_COPIES = 10 * MAX_VALUES  # that one rewrite may make, many of which turn out equal


@dataclass(frozen=True)
class Store:
    pointer: str
    index: Index
    value: Value
    mask: Value = TRUE


@dataclass(frozen=True)
class Stage:
    """A stage is what one launch does. Every load comes before every store."""

    stores: tuple[Store, ...]

    def __post_init__(self) -> None:
        require(len(self.nodes) <= MAX_VALUES, "the kernel would have too many operations")

    @cached_property
    def nodes(self) -> list[Value]:
        return values.toposort(store.value for store in self.stores)

    @property
    def loads(self) -> list[Load]:
        return [value for value in self.nodes if isinstance(value, Load)]

    @property
    def reductions(self) -> list[Reduce]:
        return [value for value in self.nodes if isinstance(value, Reduce)]

    @property
    def scans(self) -> list[Scan]:
        return [value for value in self.nodes if isinstance(value, Scan)]

    @property
    def is_pointwise(self) -> bool:
        return not (self.reductions or self.scans)

    @cached_property
    def in_place(self) -> set[str]:
        """Return the pointers that the stage both loads from and stores to."""
        return {store.pointer for store in self.stores} & {load.pointer for load in self.loads}

    @property
    def unreduced_stores(self) -> list[Store]:
        """Return the stores that wait for no reduction and for no load of their buffer."""
        free = (store for store in self.stores if store.pointer not in self.in_place)
        return [store for store in free if not Stage((store,)).reductions]

    @property
    def indices(self) -> list[Index]:
        indexed = (Store, Load, values.IndexExpr, values.NotNegative)
        return [each.index for each in (*self.stores, *self.nodes) if isinstance(each, indexed)]

    @property
    def axes(self) -> frozenset[Axis]:
        """Return the axes that the stores run over."""
        return frozenset().union(*(store.index.axes for store in self.stores))

    def rewrite(self, change: values.Change, reindex: values.Reindex = lambda i: i) -> "Stage":
        """Return the stage with its stores rebuilt by `values.rewrite`."""
        roots = [value for store in self.stores for value in (store.value, store.mask)]
        new = iter(values.rewrite(roots, change, reindex))
        stores = (Store(s.pointer, reindex(s.index), next(new), next(new)) for s in self.stores)
        return Stage(tuple(stores))

    def substitute(self, point: Mapping[Axis, Index]) -> "Stage":
        return self.rewrite(lambda old, new: new, lambda index: index.substitute(point))
