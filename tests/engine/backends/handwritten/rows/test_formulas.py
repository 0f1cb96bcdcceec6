"""Facts become formulas of the row count, and a guard's domain is read back from them."""

import ast

import pytest

from kernelopt.engine.backends.handwritten.edits.domains import Domain, evaluate
from kernelopt.engine.backends.handwritten.rows import counts, formulas
from kernelopt.engine.core.measurements import Blocks, Timings
from kernelopt.engine.core.recording import RowRange
from kernelopt.engine.gates import performance

COUNTS = (8192, 8191, 4096, 2048, 8193, 16384)


def cdiv(a, b):
    return -(a // -b)


def fit(fact):
    found = formulas.fit({n: {"x": str(fact(n))} for n in COUNTS})
    return found and found["x"]


@pytest.mark.parametrize(
    "size",
    [
        lambda n: 7,
        lambda n: n * 4096,
        lambda n: cdiv(n, 64),
        lambda n: cdiv(n, 132),
        lambda n: cdiv(n * 100, 1024),
        lambda n: cdiv(n, 128) * 56,
    ],
)
def test_a_formula_holds_at_counts_that_it_has_not_seen(size):
    formula = fit(size)
    assert all(evaluate(formula, n) == [size(n)] for n in range(2048, 16384, 37))


@pytest.mark.parametrize(
    "fact", [lambda n: n * n, lambda n: min(n, 5000), lambda n: 1 / n, lambda n: repr(str(n))]
)
def test_what_is_no_multiple_of_rows_or_blocks_gets_none(fact):
    assert fit(fact) is None


def test_batch_and_sequence_become_one_size():
    fact = fit(lambda n: f"(torch.float16, {2 - n % 2}, {n // (2 - n % 2)}, 64)")
    assert fact == "[torch.float16, rows * 64]"
    assert formulas.find_count({"x": fact}) == "_kernelopt_size(x) // 64"
    assert formulas.rename("(rows, 'rows')", "n") == "(n, 'rows')"


@pytest.mark.parametrize(("low", "high"), [(2, 3), (128, 32768), (3000, 6001), (4097, 4400)])
def test_the_ragged_counts_reach_every_variant_that_triton_compiles(low, high):
    def variant(n):
        return [(size == 1, size % 16 == 0) for size in (n, cdiv(n, 132))]

    rows = RowRange(low, high, {"n": "rows", "each": "(rows + 131) // 132"})
    chosen = counts.choose_ragged(rows, [low, high])
    assert all(low <= n <= high for n in chosen) and len(chosen) <= 6
    reached = [*map(variant, (low, high, *chosen))]
    assert all(variant(n) in reached for n in range(low, high + 1))


def test_a_count_of_whole_blocks_is_examined_though_the_recorded_one_is_ragged():
    assert 2048 in counts.choose_ragged(RowRange(250, 4000, {"n": "rows"}), [250, 1000, 4000])


@pytest.mark.parametrize(
    ("other", "shared"),
    [
        (Domain({"x": "(torch.float16, 4, 25, 64)", "eps": "0.5"}), range(100, 101)),
        (Domain({"x": "(torch.float16, 2, n, 64)"}, (), 8, 32, "n"), range(16, 65)),
        (Domain({"x": "(torch.float32, 100, 64)"}), None),
        (Domain({"x": "(torch.float16, 100, 64)", "mode": "'max'"}), None),
        (Domain({"x": "(torch.float16, 100, 64)"}, ((0, 1, 0),)), None),
        (Domain({"x": "None"}), None),
    ],
)
def test_two_domains_share_the_counts_at_which_both_could_say_yes(other, shared):
    own = Domain({"x": "[torch.float16, rows * 64]", "eps": "float", "mode": "'sum'"})
    assert (own.find_shared(other) or None) == shared


def test_a_fact_is_never_run():
    text = "__import__('sys').exit()"
    assert evaluate(text, 1) == [ast.unparse(ast.parse(text))]


@pytest.mark.parametrize(
    ("call_ms", "gpu_ms", "busy_share", "passes"),
    [(0.9, 0.8, 0, True), (1.005, 0.8, 0, False), (0.9, 1.01, 0, False), (0.9, 0.8, 0.5, False)],
)
def test_an_edit_may_lose_neither_as_a_whole_call_nor_on_the_gpu(
    call_ms, gpu_ms, busy_share, passes
):
    ones = (1.0,) * 60
    blocks = Blocks(
        "", ones, ones, (call_ms,) * 60, gpu_baseline=ones, gpu_candidate=(gpu_ms,) * 60
    )
    assert performance.is_no_slower(Timings((blocks,), busy_share)) == passes
