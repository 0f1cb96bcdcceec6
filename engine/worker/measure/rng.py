"""Lets an eager model draw the same random numbers twice, the second time in float64."""

import contextlib
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

# Each gives one tensor, and leaves nothing else behind that depends on what it drew.
PLAIN_RANDOM_OPERATIONS = (
    *("bernoulli", "exponential", "multinomial", "normal", "poisson", "randperm", "random"),
    *("rand", "rand_like", "randint", "randint_like", "randn", "randn_like", "uniform"),
)


class Unrepeatable(RuntimeError):
    """The second run cannot be given the numbers of the first."""


class RandomTape(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._drawn: deque[Tensor] = deque()
        self._repeats = False

    @contextlib.contextmanager
    def recorded(self) -> Iterator[None]:
        # Fused attention would keep its mask to itself.
        with sdpa_kernel(SDPBackend.MATH), self:
            yield

    @contextlib.contextmanager
    def repeated(self) -> Iterator[None]:
        self._repeats = True
        with self.recorded():
            yield
        if self._drawn:
            raise Unrepeatable("it draws less in float64")

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return result
        name = func.overloadpacket.__name__.removesuffix("_")
        if name in PLAIN_RANDOM_OPERATIONS:
            return self._shared(result)
        if name != "native_dropout":
            raise Unrepeatable(f"{name} does not show what it draws")
        (values, chance, train), mask = args, self._shared(result[1])
        if not self._repeats or train is False or chance == 1:
            return result
        return values * mask / (1 - chance), mask

    def _shared(self, drawn: Tensor) -> Tensor:
        if not self._repeats:
            self._drawn.append(drawn.clone())
            return drawn
        if not self._drawn or self._drawn[0].shape != drawn.shape:
            raise Unrepeatable("it draws something else in float64")
        return drawn.copy_(self._drawn.popleft())


def generator_state() -> bytes:
    """It changes whenever anything is drawn."""
    states = [torch.get_rng_state()]
    if torch.cuda.is_initialized():
        states.append(torch.cuda.get_rng_state())
    return bytes(torch.cat(states).tolist())
