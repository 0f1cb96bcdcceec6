"""What a folder holds, and how follow-ups merge. Captures and winners are made up."""

import ast
import difflib
import json
import shutil
from dataclasses import replace
from pathlib import Path, PurePosixPath

import pytest

from kernelopt.engine.backends.inductor import patch, prune
from kernelopt.engine.backends.inductor.site import RegionSite
from kernelopt.engine.core.errors import BadInput
from kernelopt.engine.core.plan import Argument, Library, View
from kernelopt.engine.core.types import Recipe, Target
from kernelopt.engine.replacements import folders, format_1, target_files
from kernelopt.engine.replacements.formatting import dump_code
from kernelopt.engine.store.checkout import Checkout
from kernelopt.runtime.ledger import Ledger
from tests.support.engine import with_step
from tests.support.folders import H200, NET, add, capture, commit, region, winner
from tests.support.local_repo import FACTORY, LocalRepo

FOLDER = PurePosixPath("kernelopt_replacements")
RELEASED = Path(__file__).parents[2] / "released/finished-run/patch"
TRAINING = Target("net.py:train", "net.py", factory="train", train=True)
OTHER = Target("other.py:build", "other.py", factory="build")
MODULES = {"net.py": FACTORY.encode(), "other.py": FACTORY.encode()}
A100 = replace(H200, gpu="A100", capability=80, torch="2.11.0")


@pytest.fixture
def root(tmp_path):
    commit(tmp_path, MODULES)
    return tmp_path


def entries(root):
    """The entries, after checking that each is whole, and that the runtime sees the same."""
    checkout = Checkout(root)
    found = folders.entries_in(checkout, FOLDER)
    assert not folders.find_missing_runtime(checkout, FOLDER, found)
    assert all(folders.candidate_of(checkout, FOLDER, entry) for entry in found)
    if not (root / FOLDER / "manifest.json").exists():
        seen = Ledger(root / FOLDER).status()["replacements"]
        assert [(it["name"], it["target"]) for it in seen] == [
            (entry.name, entry.target.name) for entry in found
        ]
    return found


def held(root):
    return sorted((e.target.name, e.guard, e.description) for e in entries(root))


def make_format_1(root):
    """The released folder, whose one entry is copied for each target, and for another GPU."""
    shutil.copytree(RELEASED, root, dirs_exist_ok=True)
    [released], copies = entries(root), []
    owners = ((NET, H200), (TRAINING, H200), (OTHER, H200), (NET, A100))
    for guard, (target, on) in zip("abcd", owners, strict=True):
        file = f"relu_{guard}.py"
        shutil.copy(root / FOLDER / released.file, root / FOLDER / file)
        where = {"gpu": on.gpu, "capability": on.capability, "torch": on.torch}
        copies.append(
            replace(released, file=file, guard=guard, target=target, description="v1", **where)
        )
    (root / FOLDER / "manifest.json").write_bytes(format_1.render([released, *copies]))


def add_with(root, target, kernels, *, library=None, arguments=()):
    won = winner(kernels)
    plan = with_step(won.candidate.plan, arguments=arguments)
    site = RegionSite(replace(region(kernels), library=library), capture())
    won = replace(won, site=site, candidate=replace(won.candidate, plan=plan))
    commit(root, patch.build(Checkout(root), target, capture(), [won]))


def runtime_of(root):
    return {file.stem: file.read_bytes() for file in (root / FOLDER).glob("runtime/*.py")}


def add_for_each(root):
    add(root, "a", name="v1")
    add(root, "b", name="v1", target=TRAINING)
    add(root, "c", name="v1", target=OTHER)


@pytest.mark.parametrize("second", [TRAINING, OTHER], ids=["one module", "two modules"])
@pytest.mark.parametrize("prepare", [None, add_for_each, make_format_1])
def test_follow_ups_for_two_targets_merge_in_either_order(tmp_path, prepare, second):
    repo = LocalRepo(tmp_path / "repo")
    repo.write(MODULES)
    if prepare:
        prepare(repo.path)
    base, before = repo.commit({}), held(repo.path) if prepare else []
    # Each displaces its target's earlier entry, if there is one. They also share a new kernel.
    won = {NET.name: ("a", "x"), second.name: ("b" if second is TRAINING else "c", "y")}
    tips = []
    for target in (NET, second):
        repo.git("switch", "--detach", base)
        add(repo.path, won[target.name][0], name=target.name, target=target)
        add(repo.path, won[target.name][1], name="shared", target=target)
        tips.append(repo.commit({}))
    new = [(name, guards[0], name) for name, guards in won.items()]
    new += [(name, guards[1], "shared") for name, guards in won.items()]
    kept = [each for each in before if each[1] not in won.get(each[0], ())]
    trees = set()
    for first, then in (tips, tips[::-1]):
        repo.git("switch", "--detach", first)
        repo.git("merge", "--no-edit", then)
        assert held(repo.path) == sorted([*kept, *new])
        trees.add(repo.git("rev-parse", "HEAD^{tree}"))
    assert len(trees) == 1


def test_a_migration_loses_no_entry_of_any_target_gpu_or_torch(root):
    make_format_1(root)
    before = entries(root)
    sources = [folders.candidate_of(Checkout(root), FOLDER, entry) for entry in before]
    add(root, "z")
    after = entries(root)
    assert not (root / FOLDER / "manifest.json").exists()
    assert len(after) == len(before) + 1
    for old, candidate in zip(before, sources, strict=True):
        [new] = [entry for entry in after if replace(entry, file=old.file) == old]
        source = folders.candidate_of(Checkout(root), FOLDER, new).plan.source
        assert dump_code(ast.parse(source)) == dump_code(ast.parse(candidate.plan.source))
        is_moved = old.target.name == NET.name
        assert new.file.startswith("kernels/") == is_moved != (root / FOLDER / old.file).exists()


def test_a_removal_leaves_a_folder_in_format_1_with_its_own_runtime(root):
    make_format_1(root)
    *kept, removed = entries(root)
    changes = folders.set_records(Checkout(root), FOLDER, kept)
    assert set(changes) == {f"{FOLDER}/manifest.json", f"{FOLDER}/{removed.file}"}
    assert prune.is_removal(Checkout(root).read, changes)
    stored = json.loads((root / FOLDER / "manifest.json").read_text())
    assert (
        json.loads(changes[f"{FOLDER}/manifest.json"])["replacements"]
        == (stored["replacements"][:-1])
    )


def test_removing_a_targets_file_may_not_bring_back_its_migrated_entries(root):
    add(root, "a")
    [file] = root.glob("*/targets/*.json")
    superseded = shutil.copy(file, file.with_suffix(".migrated.json"))
    alone = {str(file.relative_to(root)): None}
    assert not prune.is_removal(Checkout(root).read, alone)
    changes = folders.set_records(Checkout(root), FOLDER, [])
    assert prune.is_removal(Checkout(root).read, changes)
    assert changes[str(superseded.relative_to(root))] is None


def test_the_runtime_has_only_the_parts_that_some_target_needs(root):
    view = View("p0", "float32", (4, 8), (8, 1))
    add(root, "a")
    plain = runtime_of(root)
    add_with(root, OTHER, "b", library=Library("mm", (view, view), view))
    assert runtime_of(root).keys() - plain.keys() >= {"library"}
    descriptor = Argument("a", "tensordesc<fp16[8,8]>", "p0", rows=(8, 8))
    assert "descriptors" not in runtime_of(root)
    add_with(root, TRAINING, "c", arguments=(descriptor,))
    assert runtime_of(root).keys() - plain.keys() >= {"library", "descriptors"}
    assert runtime_of(root).items() >= plain.items()


def test_a_follow_up_renews_an_older_runtime_and_leaves_other_targets_files(root):
    add(root, "a", target=OTHER)
    ours, before = runtime_of(root), entries(root)
    for part in ("wrapper", "since_dropped"):
        (root / FOLDER / f"runtime/{part}.py").write_text("older = True\n")
    changes = add(root, "b")
    assert runtime_of(root) == ours and before[0] in entries(root)
    assert f"{FOLDER}/{target_files.path_of(OTHER.name)}" not in changes


def test_an_entry_comes_back_with_its_recipe(root):
    recipe = Recipe("test", "rule", {"configs": [{"XBLOCK": 64}]})
    won = winner("a")
    won = replace(won, candidate=replace(won.candidate, recipe=recipe))
    commit(root, patch.build(Checkout(root), NET, capture("a"), [won]))
    [entry] = entries(root)
    assert folders.candidate_of(Checkout(root), FOLDER, entry).recipe == recipe


def test_a_new_torch_changes_one_line_in_whatever_order_the_winners_come(root):
    add(root, "a", "b", "c")
    add(root, "a", on=A100)
    [file] = root.glob("*/targets/*.json")
    old, upgraded = file.read_text().splitlines(), replace(H200, torch="2.14.1")
    add(root, "c", "a", "b", on=upgraded)
    current = [entry for entry in entries(root) if not entry.is_for_versions(H200)]
    commit(root, folders.set_records(Checkout(root), FOLDER, current))
    changed = [
        line for line in difflib.ndiff(old, file.read_text().splitlines()) if line[0] in "+-"
    ]
    assert len(changed) == 2


def test_entries_of_one_name_keep_the_settings_that_each_was_verified_with(root):
    add(root, "a", on=A100)
    add(root, "a", target=replace(NET, train=True))
    assert {entry.gpu: entry.target.train for entry in entries(root)} == {
        "A100": False,
        "H200": True,
    }


def test_each_target_gets_a_safe_file_of_its_own():
    names = ["a/b.py:f", "a_b.py:f", "A/b.py:f", "../../x", "模型", "", "x" * 999, "a.migrated"]
    paths = [PurePosixPath(target_files.path_of(name)) for name in names]
    assert len({str(path).lower() for path in paths}) == len(names)
    for path in paths:
        assert str(path.parent) == "targets" and len(path.name) < 80
        assert path.stem.isascii() and path.stem.replace("_", "").isalnum()
    assert target_files.path_of("models/net.py:build") == "targets/models_net_build_7ab83b8f.json"


@pytest.mark.parametrize(
    "old, new",
    [
        ('"version": 2', '"version": 3'),
        ('"version": 2', '"version": 2, "later": []'),
        ('"guard":', '"later_guard": 1, "guard":'),
        ('"kernel":', '"later_option": 1, "kernel":'),
        ('"verified_on": 0', '"verified_on": 7'),
        ('"kernels/', '"../'),
        ('"target":', '"target"'),
    ],
)
def test_a_file_that_is_damaged_or_from_a_later_release_is_refused(root, old, new):
    add(root, "a", target=OTHER)
    [file] = root.glob("*/targets/*.json")
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))
    with pytest.raises(BadInput, match=file.name):
        add(root, "b")
