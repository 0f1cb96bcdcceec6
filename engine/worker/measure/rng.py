"""Lets an eager model draw the same random numbers twice, the second time in float64."""

import contextlib
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from kernelopt.engine.worker.compat import TorchDispatchMode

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
        self._is_replaying = False

    @contextlib.contextmanager
    def record(self) -> Iterator[None]:
        # Fused attention would keep its mask to itself.
        with sdpa_kernel(SDPBackend.MATH), self:
            yield

    @contextlib.contextmanager
    def replay(self) -> Iterator[None]:
        self._is_replaying = True
        with self.record():
            yield
        if self._drawn:
            raise Unrepeatable("it draws less in float64")

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return result
        name = func.overloadpacket.__name__.removesuffix("_")
        if name in PLAIN_RANDOM_OPERATIONS:
            return self._share(result)
        if name != "native_dropout":
            raise Unrepeatable(f"{name} does not show what it draws")
        (values, chance, train), mask = args, self._share(result[1])
        if not self._is_replaying or train is False or chance == 1:
            return result
        return values * mask / (1 - chance), mask

    def _share(self, drawn: Tensor) -> Tensor:
        if not self._is_replaying:
            self._drawn.append(drawn.clone())
            return drawn
        if not self._drawn or self._drawn[0].shape != drawn.shape:
            raise Unrepeatable("it draws something else in float64")
        return drawn.copy_(self._drawn.popleft())


def seed(value: int) -> None:
    """Seed the generators in use. `torch.manual_seed` formats a stack for each absent device."""
    torch.default_generator.manual_seed(value)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(value)


def generator_state() -> bytes:
    """Return the state of torch's generators, which changes whenever a number is drawn."""
    states = [torch.get_rng_state()]
    if torch.cuda.is_initialized():
        states.append(torch.cuda.get_rng_state())
    return bytes(torch.cat(states).tolist())
