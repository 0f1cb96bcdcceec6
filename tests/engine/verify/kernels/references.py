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


class AddSquare(Reference):
    shapes = ((16, 64), (16, 64))

    def forward(self, x, residual):
        total = x + residual
        return total * total, total


class Normalize(Reference):
    shapes, axis = ((32, 64),), 1

    def forward(self, x):
        return nn.functional.normalize(x, dim=self.axis)


class NormalizeColumns(Normalize):
    axis = 0


class Rescale(Reference):
    def forward(self, x):
        low, high = x.amin(1, keepdim=True), x.amax(1, keepdim=True)
        return (x - low) / (high - low).clamp(min=1e-12)


class MaskedMean(Reference):
    @classmethod
    def inputs(cls):
        # The tied set drops tokens at random, and now and then it would empty a shorter row.
        return [torch.rand(8, 128), (torch.rand(8, 128) < 0.5).long()]

    def forward(self, x, mask):
        return (x * mask).sum(1) / mask.sum(1).clamp(min=1)


class SafeSoftmax(Reference):
    def forward(self, scores):
        return torch.where(scores.amax(1, keepdim=True) == -torch.inf, 0.0, scores.softmax(1))


class CrossEntropy(Reference):
    ignored = -100

    @classmethod
    def inputs(cls):
        return [torch.rand(8, 32), torch.randint(32, (8,))]

    def forward(self, logits, labels):
        return nn.functional.cross_entropy(logits, labels, ignore_index=self.ignored)


class SegmentationLoss(CrossEntropy):
    ignored = 255

    @classmethod
    def inputs(cls):
        """Sorted by chance."""
        return [torch.rand(8, 32), torch.tensor([0, 3, 3, 4, 9, 20, 21, 31])]

    def forward(self, logits, labels):
        is_kept = labels.int() != self.ignored
        losses = -logits.log_softmax(1).gather(1, (labels * is_kept)[:, None])[:, 0]
        return torch.where(is_kept, losses, 0.0).sum() / is_kept.sum()


class PaddedEmbedding(Reference):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(40, 32, padding_idx=39)

    @classmethod
    def inputs(cls):
        return [torch.randint(1, 30, (4, 8))]

    def forward(self, tokens):
        return self.embedding(tokens)


class NextTokenLoss(PaddedEmbedding):
    """Its tokens are its labels too, so the ignored label is no valid input."""

    def forward(self, tokens):
        logits = self.embedding(tokens[:, :-1]) @ self.embedding.weight.T
        return nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


class AddPrevious(Reference):
    """Adds to each token the one before it in the same packed sequence."""

    offsets = (0, 5, 5, 12, 16)

    @classmethod
    def inputs(cls):
        return [torch.rand(16, 64), torch.tensor(cls.offsets, dtype=torch.int32)]

    def forward(self, x, offsets):
        is_first = (torch.arange(len(x), device=x.device)[:, None] == offsets).any(1)
        return x + torch.where(is_first[:, None], 0.0, x.roll(1, 0))


class Project(Reference):
    """Its matrices are neither parameters nor buffers."""

    shapes = ((16, 64),)

    def __init__(self):
        super().__init__()
        self.basis = torch.outer(torch.arange(64.0), torch.arange(64.0)).mul(0.05).cos() / 8
        self.others = {"flipped": [self.basis.flip(0)]}

    def project(self, x):
        return x @ self.basis @ self.others["flipped"][0]

    def activate(self, x):
        return x * x.sigmoid()

    def forward(self, x):
        return self.activate(self.project(x))


class LazyProject(Project):
    def __init__(self):
        super().__init__()
        self.linear, self.unused = nn.LazyLinear(64), nn.LazyLinear(8)

    def project(self, x):
        return self.linear(x)


class Float32Only(Project):
    def project(self, x):
        if x.element_size() != 4:
            raise TypeError("only four bytes will do")
        return x


class NormalizedEmbedding(PaddedEmbedding):
    def forward(self, tokens):
        return nn.functional.normalize(self.embedding(tokens), dim=-1)


class SafeLoss(CrossEntropy):
    def forward(self, logits, labels):
        total = nn.functional.cross_entropy(logits, labels, reduction="sum")
        return total / (labels != self.ignored).sum().clamp(min=1)


class SegmentMean(Reference):
    @classmethod
    def inputs(cls):
        return [torch.rand(16, 64), torch.tensor([0, 4, 8, 12, 16])]

    def count(self, offsets):
        return offsets.diff().clamp(min=1)

    def forward(self, x, offsets):
        rows = torch.arange(len(x), device=x.device)
        is_inside = (offsets[:-1, None] <= rows) & (rows < offsets[1:, None])
        return (is_inside[..., None] * x).sum(1) / self.count(offsets)[:, None]


class LastToken(Reference):
    """A fully masked row would put its index out of range."""

    @classmethod
    def inputs(cls):
        return [torch.rand(8, 64), torch.ones(8, 64, dtype=torch.int64)]

    def forward(self, x, mask):
        return x.gather(1, mask.sum(1, keepdim=True) - 1)
