"""Properties of the guard, on a wrapper that Inductor really wrote."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernelopt.engine.replacements.manifest import FOLDER
from kernelopt.runtime.folder import Runtime
from kernelopt.runtime.sites import redirect
from kernelopt.runtime.wrapper import Wrapper
from tests.support.properties import examples

pytestmark = pytest.mark.xdist_group("runtime")


@pytest.fixture(scope="module")
def stock(facts):
    return facts["disabled"]["wrapper"]


def pair(source):
    """The window of the wrapper's two launches, if they still form one."""
    return next(
        (window for window in Wrapper(source).windows(2) if len(window.launches) == 2), None
    )


def lines_matching(source, pattern):
    return list(re.finditer(rf"^ +(?:{pattern}).*$", source, re.MULTILINE))


def splice(source, start, end, text):
    return source[:start] + text + source[end:]


@pytest.mark.parametrize(
    "line",
    [
        "{0} = copy_if_misaligned({0})",
        "assert_size_stride_grouped(({0}, ), ((20, 24), ), ((24, 1), ), 'input')",
    ],
)
def test_what_a_newer_torch_does_to_an_input_between_launches_does_not_matter(stock, line):
    last = lines_matching(stock, r"triton_\w+\.run")[-1]
    indent, name = re.match(" *", last[0])[0], re.search(r"arg\w+", last[0])[0]
    changed = splice(stock, last.start(), last.start(), f"{indent}{line.format(name)}\n")
    assert pair(changed).guard == pair(stock).guard


def defined_in_place(source):
    """As torch 2.16 writes a wrapper: its kernels are code, not strings."""
    quoted = r"^\w+ = async_compile\.triton\('\w+', '''(.*?)''', device_str='\w+'\)"
    return re.sub(quoted, r"\1", source, flags=re.MULTILINE | re.DOTALL)


def with_a_helper(source, operator="+", number=0):
    """The first kernel gets another number, and two nested helpers that are named after it."""
    old = re.search(r"def (triton_\w+)", source)[1]
    name = re.sub(r"\d+$", str(number), old)
    source, helper = defined_in_place(source).replace(old, name), f"_triton_helper_fn_add0_{name}"
    definition = (
        f"@triton.jit(noinline=True)\ndef inner{helper}(a, b):\n    return a {operator} b\n\n"
        f"@triton.jit\ndef {helper}(a, b):\n    return inner{helper}(a, b)\n\n"
    )
    source = source.replace("@triton_heuristics.", f"{definition}@triton_heuristics.", 1)
    return source.replace("    tl.store(", f"    {helper}(xindex, xindex)\n    tl.store(", 1)


def test_kernels_that_the_wrapper_defines_itself_are_the_same_kernels(stock):
    source = defined_in_place(stock)
    assert "async_compile.triton(" not in source
    assert (pair(source).guard, pair(source).bodies) == (pair(stock).guard, pair(stock).bodies)


def test_a_helpers_code_matters_and_its_kernels_number_does_not(stock):
    first, renumbered = pair(with_a_helper(stock)), pair(with_a_helper(stock, number=7))
    assert (renumbered.guard, renumbered.bodies) == (first.guard, first.bodies)
    assert pair(with_a_helper(stock, operator="*")).guard != first.guard


@examples(60)
@given(st.permutations(range(10)), st.integers(0, 500))
def test_names_and_numbering_do_not_matter(stock, order, shift):
    renamed = re.sub(r"\bbuf(\d)\b", lambda m: f"buf{order[int(m[1])] + 10}", stock)
    renamed = re.sub(r"\b(triton_\w+_)(\d)\b", lambda m: f"{m[1]}{int(m[2]) + shift}", renamed)
    assert pair(renamed).guard == pair(stock).guard


@examples(60)
@given(st.data())
def test_any_other_number_in_a_kernel_or_a_launch_changes_it_but_not_the_family(stock, data):
    line = data.draw(
        st.sampled_from(lines_matching(stock, r"(tmp|x|r0_)\w* = .*\b\d+\b|triton_\w+\.run"))
    )
    number = data.draw(st.sampled_from(list(re.finditer(r"(?<![\w.])\d+\b", line[0]))))
    other = str(int(number[0]) + data.draw(st.integers(1, 1000)))
    changed = splice(stock, line.start() + number.start(), line.start() + number.end(), other)
    assert pair(changed).guard != pair(stock).guard
    assert pair(changed).family == pair(stock).family


@examples(60)
@given(st.data())
def test_any_other_aliasing_changes_it(stock, data):
    line = data.draw(st.sampled_from(lines_matching(stock, r"triton_\w+\.run")))
    names = st.sampled_from(list(re.finditer(r"\b(buf|arg)\w+", line[0])))
    old, new = data.draw(st.lists(names, min_size=2, max_size=2, unique_by=lambda name: name[0]))
    changed = splice(stock, line.start() + old.start(), line.start() + old.end(), new[0])
    assert pair(changed).guard != pair(stock).guard


@pytest.mark.parametrize(
    "old, new",
    [
        ("'*fp32'", "'*fp16'"),
        ("cc=''", "cc=80"),
        ("'enable_fp_fusion': True", "'enable_fp_fusion': False"),
        ("'tt.divisibility', 16", "'tt.divisibility', 8"),
        ("'Grid1D'", "'Grid2D'"),
    ],
)
def test_types_device_flags_and_hints_change_it(stock, old, new):
    assert old in stock
    assert pair(stock.replace(old, new)).guard != pair(stock).guard


def test_an_intermediate_that_is_needed_later_changes_it(stock):
    intermediate = re.search(r"\.run\(\w+, (\w+)", stock)[1]
    assert [pair(stock).is_output(index) for index in range(2)] == [False, False]
    returned = stock.replace("return (", f"return ({intermediate}, ")
    assert pair(returned).is_output(1) and pair(returned).guard != pair(stock).guard


@pytest.mark.parametrize("statement", ["buf1.zero_()", "u0 = buf1.item()", "aten.add_(buf1, 1)"])
def test_no_window_spans_a_statement_that_touches_a_tensor(stock, statement):
    second = lines_matching(stock, r"triton_\w+\.run")[1]
    indent = second[0][: -len(second[0].lstrip())]
    assert pair(splice(stock, second.start(), second.start(), f"{indent}{statement}\n")) is None


def test_sizes_that_share_a_name_are_each_checked(stock):
    """Inductor reassigns a kernel's `xnumel` variable before each of its launches."""
    dynamic, count = re.subn(r"\d+, stream=", "shared_xnumel, stream=", stock)
    assert len(pair(dynamic).sizes) == count == 2


def test_launches_are_found_in_a_cuda_graphs_partition(stock, patched):
    """Inductor defines those functions before it waits for the kernels."""
    wait = "async_compile.wait(globals())\n"
    assert wait in stock
    source, runtime = stock.replace(wait, "") + wait, Runtime(patched["static"] / FOLDER)
    runtime.edit(source, lines := source.split("\n"), {})
    assert "_kernelopt_site" in "".join(lines) and not runtime.misses


@pytest.mark.parametrize(
    "origin, needs_new_memory",
    [
        (["empty_strided_cpu((9,), (1,), torch.float32)"], False),
        (["empty_strided_cpu((9,), (1,), torch.float32)", "view = aten.view(spare)"], True),
        (["aten.view(elsewhere)"], True),
    ],
)
def test_memory_that_the_window_cannot_have_read_stays_recycled(stock, origin, needs_new_memory):
    first = lines_matching(stock, r"triton_\w+\.run")[0]
    [reuse] = lines_matching(stock, r"\w+ = .*# reuse")
    indent, name = re.match(r"( *)(\w+)", reuse[0]).groups()
    changed = splice(stock, *reuse.span(), f"{indent}{name} = spare; del spare  # reuse")
    made = f"{indent}spare = " + f"\n{indent}".join(origin) + "\n"
    changed = splice(changed, first.start(), first.start(), made)
    lines = changed.split("\n")
    redirect(pair(changed), "site", lines, {})
    assert ("_kernelopt_own_memory" in "".join(lines)) == needs_new_memory
