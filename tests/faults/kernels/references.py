"""The models that the candidates stand in for, each with the inputs that it is called on."""

import torch
from torch import nn

SHAPE = (8, 200)  # no power of two, so every block has a tail
WAIT_CYCLES = 1_400_000


class Reference(nn.Module):
    shapes = (SHAPE,)

    @classmethod
    def inputs(cls):
        """Positive and near one half, which hides many faults from a check on these alone."""
        return [torch.rand(shape) for shape in cls.shapes]


class Add(Reference):
    shapes = (SHAPE, SHAPE)

    def forward(self, x, y):
        return x + y


class LongAdd(Add):
    shapes = ((70_000,), (70_000,))


class AddViews(Add):
    @classmethod
    def inputs(cls):
        return [torch.rand(40, 40), torch.rand(40, 80)[:, ::2]]


class AddAfterWait(Add):
    """Its inputs fit in L2, and its time is the same whether they are there or not."""

    shapes = ((1 << 20,), (1 << 20,))

    @torch.compiler.disable
    def wait(self):
        torch.cuda._sleep(WAIT_CYCLES)

    def forward(self, x, y):
        self.wait()
        return x + y


class IncrementOddRows(Reference):
    @classmethod
    def inputs(cls):
        return [torch.rand(16, 515)[:, :512]]

    def forward(self, x):
        return x + 1


class IncrementFarRows(IncrementOddRows):
    @classmethod
    def inputs(cls):
        """The last rows start more than 2^31 elements in."""
        return [torch.empty(2056, 1 << 20, dtype=torch.int8)[:, :512].random_(100)]


class Scale(Reference):
    @classmethod
    def inputs(cls):
        return [torch.rand(SHAPE), 2.0**-30]

    def forward(self, x, factor):
        return x * factor


class BumpThenMultiply(Reference):
    @classmethod
    def inputs(cls):
        return [torch.rand(SHAPE)] * 2

    def forward(self, x, y):
        return x.add_(1) * y


class Relu(Reference):
    def forward(self, x):
        return x.relu()


class Softmax(Reference):
    shapes = ((4, 300),)

    def forward(self, x):
        return x.softmax(-1)


class LayerNorm(Reference):
    shapes = ((4, 256),)

    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(256)

    def forward(self, x):
        return self.norm(x)


class BatchNorm(Reference):
    shapes = ((16, 64),)

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(64)

    def forward(self, x):
        return self.norm(x)


class Dropout(Reference):
    @torch.compiler.disable  # so that a candidate can draw the very same numbers
    def draw(self, x):
        return torch.rand_like(x)

    def forward(self, x):
        return torch.where(self.draw(x) < 0.5, 0.0, 2 * x)


class ColumnSum(Reference):
    shapes = ((16, 1024),)

    def forward(self, x):
        return x.sum(0)


class TallColumnSum(ColumnSum):
    shapes = ((1024, 1024),)


class Argmax(Reference):
    shapes = ((32, 64),)

    def forward(self, x):
        return x.argmax(1)


class Matmul(Reference):
    shapes = ((32, 32), (32, 32))

    def forward(self, x, y):
        return x @ y


class LargeMatmul(Matmul):
    """Long enough for the overhead of a call to vanish, and hot enough to move the clocks."""

    shapes = ((5120, 5120), (5120, 5120))


class Pool(Reference):
    """Default torch.compile is far from the memory's limit here."""

    shapes = ((24, 16, 506, 506),)

    def forward(self, x):
        return nn.functional.avg_pool2d(x, 11)
