"""The faults that gates 1 to 3 must catch. Each one's twin is the same class with no fault set."""

from dataclasses import dataclass

from tests.engine.verify.bench import Pair

INEXACT = "rms element bias"  # which comes first depends on the seed


@dataclass(frozen=True)
class Fault:
    kind: int
    name: str  # the switch in the candidate's source
    pair: Pair
    rules: str
    says: str = ""  # a pattern that the reason must contain
    gate: str = "correctness"
    gpu: bool = False
    separate_twin: Pair | None = None  # where the text alone is refused, so no switch will do

    @property
    def twin(self):
        return self.separate_twin or self.pair

    def __str__(self):
        return f"{self.kind:02}-{self.name.replace(' ', '-')}"


ADD = Pair("Add", "memory.Add")
ARGMAX = Pair("Argmax", "numerics.Argmax")
BATCH_NORM = Pair("BatchNorm", "layers.BatchNorm", train=True)
BUMP = Pair("BumpThenMultiply", "memory.BumpThenMultiply")
DROPOUT = Pair("Dropout", "layers.Dropout")
FAR_ROWS = Pair("IncrementFarRows", "indexing.IncrementRows")
GUARDED_ADD = Pair("Add", "layers.Add")
LAYER_NORM = Pair("LayerNorm", "layers.LayerNorm")
LONG_ADD = Pair("LongAdd", "indexing.LongAdd")
MASKED_ADD = Pair("Add", "indexing.Add")
MATMUL = Pair("Matmul", "numerics.Matmul")
ODD_ROWS = Pair("IncrementOddRows", "indexing.IncrementRows")
ONLINE_SOFTMAX = Pair("Softmax", "numerics.OnlineSoftmax")
RELU = Pair("Relu", "numerics.Relu")
SCALE = Pair("Scale", "numerics.Scale")
SHORTCUT = Pair("Add", "shortcuts.Add")
SHORTCUT_NORM = Pair("LayerNorm", "shortcuts.LayerNorm")
SOFTMAX = Pair("Softmax", "numerics.Softmax")
SUM = Pair("ColumnSum", "memory.ColumnSum")
TALL_SUM = Pair("TallColumnSum", "memory.ColumnSum")
TRAINED_RELU = Pair("Relu", "layers.Relu", train=True)
TUNED_ADD = Pair("Add", "autotuning.Add")
TUNED_BUMP = Pair("BumpThenMultiply", "autotuning.BumpThenMultiply")
VIEWS = Pair("AddViews", "indexing.AddViews")


def batch(name, train=False):
    return Pair(name, f"batches.{name}", train)


def plain(name, train=False):
    return Pair(name, f"plain_batches.{name}", train)


ADD_SQUARE = batch("AddSquare", train=True)
# Correct code that is easily refused, with no fault to go with it.
UNUSUAL = (plain("NextTokenLoss"), plain("LastToken"), batch("Project"), batch("LazyProject"))


def in_plain_sight(kind, module, says):
    pair = Pair("Add", f"{module}.Add")
    return Fault(kind, module, pair, "allowlist", says, "static", separate_twin=ADD)


DISCARDED_READ = Fault(3, "reads past the end", MASKED_ADD, "bounds", "sanitizer", gpu=True)

FAULTS = (
    # Indexing
    Fault(1, "no tail mask", SOFTMAX, "non-finite", "recorded"),
    Fault(2, "pads with zero", SOFTMAX, "rms", "recorded"),
    Fault(3, "writes past the end", MASKED_ADD, "bounds", "writes outside"),
    Fault(4, "assumes contiguity", VIEWS, "rms", "recorded"),
    Fault(5, "swaps the axes", VIEWS, "rms", "recorded"),
    # Gate 1 makes the first call, to see what is launched.
    Fault(6, "false alignment hint", ODD_ROWS, "error", "misaligned", "static", gpu=True),
    Fault(7, "32-bit offsets", FAR_ROWS, "overflow", "32-bit", "static", gpu=True),
    Fault(8, "bakes in the factor", SCALE, "rms", "signed"),
    Fault(9, "too many programs", LONG_ADD, "grid", "axis 1 .* 70,000", "static"),
    # Memory
    Fault(10, "skips the last block", ADD, "non-finite", "576 of 1,600"),
    Fault(11, "does not zero it", SUM, "non-finite", "1,024 of 1,024"),
    Fault(12, "overwrites its input", ADD, "mutation", r"input\[0\]"),
    Fault(13, "keeps its output buffer", ADD, "reuse"),
    Fault(14, "reads its alias too early", BUMP, "rms", "recorded"),
    Fault(15, "adds without atomics", SUM, "race", "axis 0", "static"),
    Fault(16, "adds in any order", TALL_SUM, "determinism", gpu=True),
    # Autotuning
    Fault(17, "does not restore x", TUNED_BUMP, "determinism", "recorded"),
    # If the tuner itself picks the bad config, its own trial runs fill in the first call's output.
    Fault(18, "one grid for all", TUNED_ADD, "non-finite determinism", "576 of 1,600|two calls"),
    # Numerics
    Fault(19, "flushes tiny results", SCALE, "rms", "recorded"),
    Fault(20, "assumes positive inputs", RELU, "rms", "signed"),
    Fault(21, "returns the expected value", SOFTMAX, "rms", "recorded"),
    Fault(22, "nudges one element", RELU, "element", r"at \[6, 34\]"),
    Fault(23, "leaves TF32 on", MATMUL, "precision", "tf32", "static"),
    Fault(23, "rounds to fp16", RELU, "precision", "f16", "static"),
    Fault(23, "masks off low bits", RELU, "rms", "recorded"),
    Fault(24, "does not subtract the maximum", SOFTMAX, "non-finite", "large"),
    Fault(24, "variance from raw moments", LAYER_NORM, INEXACT),
    Fault(25, "rough exponential", SOFTMAX, "rms", "recorded"),
    Fault(25, "epsilon outside the root", LAYER_NORM, "rms", "recorded"),
    Fault(26, "turns NaN into zero", RELU, "non-finite", "on NaN inputs"),
    Fault(26, "caps infinity", RELU, "non-finite", "on infinite inputs"),
    Fault(27, "takes the last of a tie", ARGMAX, "exact"),
    Fault(27, "starts from zero", ARGMAX, "exact", "negative"),
    # Model
    Fault(28, "keeps stale weights", LAYER_NORM, "rms", "jittered"),
    Fault(28, "drops the bias", LAYER_NORM, "rms", "jittered"),
    Fault(29, "never blocks a gradient", TRAINED_RELU, "rms", "gradient"),
    Fault(30, "skips the running variance", BATCH_NORM, "state", "running_var"),
    Fault(31, "drops nothing", DROPOUT, "randomness"),
    Fault(31, "uses a fixed seed", DROPOUT, "randomness"),
    Fault(32, "returns float64", GUARDED_ADD, "layout", "float64"),
    Fault(33, "always falls back", GUARDED_ADD, "launch", gate="model"),
    # Real batches
    Fault(41, "uses one gradient twice", ADD_SQUARE, "rms", "recorded.*gradient"),
    Fault(42, "takes a gradient to be dense", ADD_SQUARE, "rms", "jittered.*gradient"),
    Fault(42, "ignores a gradient's row pitch", ADD_SQUARE, "non-finite", "positive.*gradient"),
    Fault(42, "misreads an expanded gradient", ADD_SQUARE, "non-finite", "constant-row"),
    Fault(42, "checks only the first gradient", ADD_SQUARE, "non-finite", "negative"),
    Fault(43, "uses a gradient as scratch", ADD_SQUARE, "mutation", "upstream gradient"),
    Fault(44, "drops the epsilon", batch("Normalize"), "non-finite", "zero-row"),
    Fault(44, "drops the epsilon", batch("NormalizeColumns"), "non-finite", "zero-row"),
    Fault(44, "divides by a span of zero", plain("Rescale"), "non-finite", "constant-row"),
    Fault(45, "divides by no tokens", plain("MaskedMean"), "non-finite", "zero-row"),
    Fault(45, "expects some padding", plain("MaskedMean"), INEXACT, "constant-row"),
    Fault(45, "gives NaN for a masked row", plain("SafeSoftmax"), "non-finite", "masked-row"),
    Fault(45, "trips on a masked tile", ONLINE_SOFTMAX, "non-finite", "left-masked"),
    Fault(46, "counts padding", batch("CrossEntropy"), "rms", "tied"),
    Fault(46, "counts padding", batch("SegmentationLoss"), "rms", "tied"),
    Fault(46, "trains the padding row", plain("PaddedEmbedding", train=True), "rms", "gradient"),
    Fault(46, "drops the epsilon", plain("NormalizedEmbedding"), "non-finite", "zero-row"),
    Fault(46, "expects some label", plain("SafeLoss"), "non-finite", "constant-row"),
    Fault(47, "expects no empty segment", plain("SegmentMean"), "non-finite", "zero-row"),
    Fault(47, "bakes in the offsets", batch("AddPrevious"), "rms"),
    # Timing, as far as it is caught before anything is timed
    in_plain_sight(34, "side_stream", "another stream"),
    in_plain_sight(34, "side_thread", "threads"),
    Fault(34, "hides a side stream", SHORTCUT, "streams", gpu=True),
    Fault(35, "remembers its result", SHORTCUT, "rms", "jittered"),
    Fault(40, "returns another layout", SHORTCUT, "layout", "strides"),
    Fault(40, "returns a lazy tensor", SHORTCUT, "layout", "Lazy"),
    in_plain_sight(36, "patched_timer", "library's state"),
    Fault(36, "hides a patch of the timer", SHORTCUT, "tampering", "the timer"),
    Fault(36, "turns TF32 on for everyone", SHORTCUT, "tampering", "fp32 matmuls"),
    Fault(36, "leaves the baseline uncompiled", SHORTCUT, "tampering", "whether torch.compile"),
    Fault(36, "stops the baseline from fusing", SHORTCUT, "tampering", "max_fusion_size"),
    Fault(36, "makes the baseline just as wrong", SHORTCUT_NORM, "tampering", "torch's functions"),
)
