"""Keeps replacement folders from growing: a run ends by removing what it has shown to be stale.

Only the GPU that an entry was verified on can judge it, and only in a run that reached a verdict.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

from kernelopt.engine.backends.inductor import patch
from kernelopt.engine.core.measurements import Capture
from kernelopt.engine.core.plan import Library
from kernelopt.engine.core.types import Environment, Job, Retired, Stale, Target, TargetResult
from kernelopt.engine.replacements import folders, packaging, target_files
from kernelopt.engine.replacements.activation import remove_activation
from kernelopt.engine.replacements.manifest import FOLDER, AnyEntry, Record, RewriteEntry
from kernelopt.engine.store.checkout import Checkout
from kernelopt.engine.store.journal import Journal

GONE = "it was deleted or renamed"


@dataclass(frozen=True)
class Survey:
    """A survey lists what a target launches. A resumed run reads it from the journal."""

    folder: str
    environment: Environment
    regions: tuple[tuple[str, tuple[int, ...]], ...]  # guards and sizes
    incumbents: int  # how many replacements it had already
    calls: tuple[Library, ...] = ()  # the library calls in those regions
    matches: tuple[tuple[str, tuple[int, ...]], ...] = ()  # in its graphs: guards and sizes
    rewrites: tuple[str, ...] = ()  # the entries that its graphs were compiled with

    def has_use_for(self, entry: AnyEntry) -> bool:
        if isinstance(entry, RewriteEntry):
            serves = entry.name in self.rewrites or any(entry.serves(*it) for it in self.matches)
            return serves and entry.is_for_versions(self.environment)
        has_its_call = any(map(entry.takes_over, (None, *self.calls)))
        if not (entry.is_for_versions(self.environment) and has_its_call):
            return False
        return any(entry.guard == guard and entry.admits(sizes) for guard, sizes in self.regions)


class FolderPruner:
    def __init__(self, job: Job, checkout: Checkout, journal: Journal) -> None:
        self._job, self._journal, self._original = job, journal, checkout.original
        self._targets = {target.name: target for target in job.targets}
        # A working tree may hold a data set, so only a commit is searched for folders.
        found = folders.find(checkout) if job.head_sha else []
        self._stale = [PurePosixPath(s.folder) for s in job.stale if s.kind == "model"]
        self.places = [*found, *self._stale]

    def without_refused(self, target: Target, checkout: Checkout) -> Checkout:
        """Return the checkout without the target's replacements, if they failed a gate."""
        for stale in self._refused(target):
            folder = PurePosixPath(stale.folder)
            entries = folders.all_entries_in(checkout, folder)
            others = [e for e in entries if (e.target.name, e.gpu) != (stale.target, stale.gpu)]
            checkout = checkout.patched(folders.set_records(checkout, folder, others))
        return checkout

    def survey(self, target: Target, capture: Capture, existing: int) -> None:
        launched = [it for region in capture.with_library_regions().regions for it in region.cases]
        regions = tuple((region.guard, region.sizes) for region in launched)
        calls = tuple(region.library for region in launched if region.library)
        survey = Survey(
            str(patch.folder_of(capture)), capture.environment, regions, existing, calls
        )
        matched = [it for match in capture.matches for it in match.cases]
        survey = replace(
            survey,
            matches=tuple((match.guard, match.sizes) for match in matched),
            rewrites=tuple(match.applied for match in matched if match.applied),
        )
        self._journal.note(target.name, "survey", survey)

    def is_refreshing(self, target: Target) -> bool:
        return any(stale.target == target.name for stale in self._job.stale)

    def notes(self) -> tuple[str, ...]:
        return tuple(
            f"The baseline of {name} is torch.compile with the replacements that it has already."
            for name, survey in self._surveys.items()
            if survey.incumbents
        )

    def sweep(
        self,
        checkout: Checkout,
        results: Sequence[TargetResult],
        describe_machine: Callable[[], Environment | None],
    ) -> tuple[Checkout, tuple[Retired, ...]]:
        """Remove what is stale. `describe_machine` may start a worker, so it is called late."""
        judge = _Judge(self._targets, self._surveys, {r.name: r for r in results}, describe_machine)
        surveyed = (PurePosixPath(survey.folder) for survey in self._surveys.values())
        retired: list[Retired] = []
        for folder in dict.fromkeys((*surveyed, *self.places)):
            if folder in self._stale and not folders.has_data(self._original, folder):
                checkout, orphans = self._without_orphans(checkout, folder)
                retired += orphans
            if not (before := folders.readable_entries_in(self._original, folder)):
                continue
            kept, entries = [], folders.all_entries_in(checkout, folder)
            staying = {*map(_identify, entries)}
            retired += [self._displaced(folder, e) for e in before if _identify(e) not in staying]
            for entry in entries:
                owner, why = judge.decide(checkout, folder, entry)
                kept += [replace(entry, target=owner)] if owner else []
                retired += [_retired(folder, entry, why)] if why else []
            checkout = checkout.patched(folders.set_records(checkout, folder, kept))
            if not folders.records_in(checkout, folder):
                checkout = checkout.patched(folders.remove_folder(checkout, folder))
        renewed = {(result.name, name) for result in results for name in result.renewed}
        return checkout, tuple(it for it in retired if (it.target, it.name) not in renewed)

    def _without_orphans(
        self, checkout: Checkout, folder: PurePosixPath
    ) -> tuple[Checkout, list[Retired]]:
        """Remove what a folder that lost its targets' files holds, but for what the run renewed."""
        [stale, *_] = (each for each in self._job.stale if each.folder == str(folder))
        entries = folders.all_entries_in(checkout, folder)
        unused = set(stale.files) - {entry.file for entry in entries}
        checkout = checkout.patched(dict.fromkeys(str(folder / name) for name in unused))
        if not folders.records_in(checkout, folder):
            checkout = checkout.patched(folders.remove_folder(checkout, folder))
        return checkout, [Retired(stale.target, str(folder), (), stale.reason)]

    @functools.cached_property
    def _surveys(self) -> dict[str, Survey]:
        # This is first read when the last target is done.
        found = {name: self._journal.recall(name, "survey", Survey) for name in self._targets}
        return {name: survey for name, survey in found.items() if survey}

    def _refused(self, target: Target) -> list[Stale]:
        return [s for s in self._job.stale if s.target == target.name and s.failed_a_gate]

    def _displaced(self, folder: PurePosixPath, entry: AnyEntry) -> Retired:
        reasons = (stale.reason for stale in self._refused(entry.target))
        return _retired(folder, entry, next(reasons, "a faster one takes its place"))


@dataclass(frozen=True)
class _Judge:
    targets: Mapping[str, Target]
    surveys: Mapping[str, Survey]
    results: Mapping[str, TargetResult]
    describe_machine: Callable[[], Environment | None]

    def decide(
        self, checkout: Checkout, folder: PurePosixPath, entry: AnyEntry
    ) -> tuple[Target | None, str]:
        """Return the entry's owner from now on, if any, and the reason if that is a change."""
        name, unchanged = entry.target.name, (entry.target, "")
        has_file = not folders.find_missing_kernels(checkout, folder, entry)
        users = [user for user in self.surveys if has_file and self._uses(user, folder, entry)]
        if name in users:
            return unchanged
        if name in self.surveys and self.results[name].is_final:
            why = _why_unused(entry, self.surveys[name]) if has_file else "its file is missing"
        elif self._is_gone(entry.target) or (
            users and folders.is_gone(entry.target, checkout.read)
        ):
            why = f"{name} was deleted or renamed"
            if not users and not all(result.is_final for result in self.results.values()):
                return unchanged  # the target that could not be run may be its new name
        else:
            return unchanged
        if (here := self.describe_machine()) is None or here.gpu != entry.gpu:
            return unchanged
        if users:
            return self.targets[users[0]], f"{why}, so it now belongs to {users[0]}"
        return None, why

    def _uses(self, name: str, folder: PurePosixPath, entry: AnyEntry) -> bool:
        survey = self.surveys[name]
        # A model that moved may still import its old folder, until it has a new one.
        has_left = survey.folder != str(folder) and self.results[name].outcome == "improved"
        return survey.has_use_for(entry) and not has_left

    def _is_gone(self, owner: Target) -> bool:
        if owner.name in self.targets:
            return self.targets[owner.name].skip_reason == GONE
        # A recorded model's name changes with its weights. Its command now runs others.
        recorded = (self.targets[name].commands for name in self.surveys)
        return bool(owner.commands) and owner.commands in recorded


def is_removal(before: Callable[[str], bytes | None], changes: Mapping[str, bytes | None]) -> bool:
    """Tell whether a patch adds no code and no launch, so that it needs no gates."""

    def read_records(path: str, content: bytes | None) -> list[tuple[str, Record]]:
        folder = path.rpartition(f"{FOLDER}/")[0]
        records = () if content is None else folders.parse(content, path)
        return [(folder, record.without_owner()) for record in records]

    # A record may pass to another target, and so to another file.
    data = filter(folders.is_data_file, changes)
    earlier = [record for path in data for record in read_records(path, before(path))]

    def only_removes(path: str, old: bytes | None, new: bytes | None) -> bool:
        if folders.is_data_file(path):
            superseded = target_files.migrated_path(path)
            if new is None:  # that must not bring back what the file superseded
                return changes.get(superseded, before(superseded)) is None
            return all(record in earlier for record in read_records(path, new))
        if FOLDER in PurePosixPath(path).parent.parts:
            return new is None
        if old is None or new is None:
            return False
        if PurePosixPath(path).name in packaging.BUILD_FILES:
            return new == packaging.without_folder(old)
        return new == remove_activation(old) or _loses_edits(old, new)

    return all(
        (old := before(path)) == new or only_removes(path, old, new)
        for path, new in changes.items()
    )


def _identify(record: Record) -> tuple[object, ...]:
    """Return what stays the same when a migration moves an entry's kernels to other files."""
    return record.name, record.target.name, record.gpu, record.torch, record.triton


def _loses_edits(old: bytes, new: bytes) -> bool:
    from kernelopt.engine.backends.handwritten.edits import removal

    after = new.decode(errors="replace")
    versions = dict.fromkeys((old, remove_activation(old)))
    return any(removal.only_removes(each.decode(errors="replace"), after) for each in versions)


def _why_unused(entry: AnyEntry, survey: Survey) -> str:
    here = survey.environment
    if not entry.is_for_versions(here):
        return f"it is for torch {entry.torch} with triton {entry.triton}"
    if survey.has_use_for(entry):
        return f"the model's replacements are now in {survey.folder}"
    if isinstance(entry, RewriteEntry):
        return "the model's graph no longer has what it rewrites, with these shapes"
    return "the model no longer launches these kernels with these shapes"


def _retired(folder: PurePosixPath, entry: AnyEntry, why: str) -> Retired:
    file = str(folder / entry.file)
    return Retired(entry.target.name, file, entry.replaces, why, name=entry.name)
