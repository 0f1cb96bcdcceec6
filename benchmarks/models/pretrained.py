"""Does pretrained ResNet-18 get a follow-up, and still name the same classes on real pictures?

python -m benchmarks.models.pretrained WEIGHTS PICTURES

WEIGHTS is timm/resnet18.a1_in1k's model.safetensors, in any float type, and may be compressed by
xz. PICTURES is a folder of PNG and JPEG files, such as scikit-image's. Nothing is downloaded.
"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.models import runs
from benchmarks.models.__main__ import measure
from benchmarks.rows import write_csv

RESULTS = Path("benchmarks/results/pretrained-resnet18.csv")
NAME = "resnet18_pretrained"
MAX_PICTURES = 128  # the workload's batch
COLUMNS = ("outcome", "speedup", "baseline_ms", "optimized_ms", "gpu", "torch", "commit")


def classify_both_ways(job, changes):
    """Return what plain torch.compile makes of the pictures, without and with the patch."""
    [target] = job.targets
    with runs.workspace_for(job) as workspace, ThreadPoolExecutor() as pool:
        started = [
            pool.submit(
                runs.run_script, "classify.py", job, workspace, root / target.path, target.factory
            )
            for root in (runs.ROOT, runs.patched_copy(workspace, changes))
        ]
        return [each.result() for each in started]


def make_row(picture, before, after):
    (first, name), (second, _) = before
    return {
        "picture": picture.name,
        "class": name,
        "patched_class": after[0][1],
        "lead": f"{first - second:.3g}",
    }


def main():
    parser = runs.parser(__doc__)
    parser.add_argument("weights", type=Path, metavar="WEIGHTS")
    parser.add_argument("pictures", type=Path, metavar="PICTURES")
    parser.add_argument("--out", type=Path, help=f"default: {RESULTS}, or in --runs if --small")
    arguments = parser.parse_args()
    out = arguments.out or (arguments.runs / "small-pretrained.csv" if arguments.small else RESULTS)
    files = sorted(arguments.pictures.resolve().glob("*"))
    pictures = [file for file in files if file.suffix.lower() in (".png", ".jpg", ".jpeg")]
    if not arguments.weights.is_file():
        parser.error(f"{arguments.weights} is not a file")
    if not 0 < len(pictures) <= MAX_PICTURES:
        parser.error(f"{arguments.pictures} must hold 1 to {MAX_PICTURES} PNG or JPEG files")
    os.environ["RESNET18_WEIGHTS"] = str(arguments.weights.resolve())
    os.environ["RESNET18_PICTURES"] = os.pathsep.join(map(str, pictures))

    found = measure(NAME, arguments)
    print("{name}: {outcome}, {speedup}x ({detail})".format_map(found), flush=True)
    job, directory = runs.run_of(NAME, arguments)
    changes = directory.read_patch() if found["outcome"] == "improved" else {}
    if arguments.small and found["outcome"] == "unmeasured":
        changes = runs.untimed_patch(job, directory)
    if not changes:
        return 3
    before, after = classify_both_ways(job, changes)
    shared = {"hits": after["hits"], **{column: found[column] for column in COLUMNS}}
    each = zip(
        pictures, before["leaders"], after["leaders"], strict=False
    )  # the batch repeats them
    rows = [make_row(*picture) | shared for picture in each]
    write_csv(out, rows)
    for row in rows:
        print("{picture}: {class}, ahead by {lead}; patched: {patched_class}".format_map(row))
    same = sum(row["class"] == row["patched_class"] for row in rows)
    print(f"{same} of {len(rows)} are the same; replacements ran {after['hits']} times")
    return 0 if same == len(rows) and after["hits"] and not before["hits"] else 3


if __name__ == "__main__":
    sys.exit(main())
