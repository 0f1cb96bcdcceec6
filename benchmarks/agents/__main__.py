"""What the agents add to the best result without an LLM. docs/benchmarks.md has the steps."""

import argparse
import json
import os
import statistics
import sys
from pathlib import Path

from benchmarks.agents.pool import run_steps
from benchmarks.agents.trial import MIN_ROOFLINE_RATIO, SUITES, Trial, suite_of
from benchmarks.rows import write_csv
from kernelopt.engine.agents.llm import chat
from kernelopt.engine.core import codec
from kernelopt.engine.core.types import AgentSettings, Host, Settings

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def begin(arguments):
    """Fixes the list, the settings and the commit whose search without an LLM is the baseline."""
    lines = [line for line in arguments.targets.read_text().splitlines() if line.strip()]
    lines = [line for line in lines if suite_of(line) in arguments.suites]
    agents = AgentSettings(rounds=arguments.rounds, exchange=True)
    plan = {
        "version": 1,
        "commit": arguments.commit,
        "settings": codec.encode(Settings(arguments.budget, llm=arguments.llm, agents=agents)),
        "targets": [line for line in lines if not line.startswith("#")],
    }
    arguments.state.mkdir(parents=True)
    (arguments.state / "plan.json").write_text(json.dumps(plan, indent=1))


def load(state):
    plan = json.loads((state / "plan.json").read_text())
    folders = (state.resolve() / line.split()[0].replace("/", "-") for line in plan["targets"])
    return plan, [*map(Trial, folders, plan["targets"])]


def measure(arguments):
    """On the GPU: the next step of every target that is not waiting for a reply."""
    plan, trials = load(arguments.state)
    os.environ["KERNELOPT_MEMORY"] = "off"
    ready = [trial for trial in trials if not trial.waiting() and not trial.is_done]
    for trial in ready:
        trial.target()  # a wrong path ends it now
    settings = codec.decode(Settings, plan["settings"])
    host = Host(gpu_lock=str(arguments.state.resolve() / "gpu.lock"))
    run_steps(ready, settings, host, arguments.jobs, arguments.seconds)
    status(arguments)


def status(arguments):
    """Anywhere: lists the open requests, and what is left to measure."""
    for trial in load(arguments.state)[1]:
        waiting = trial.waiting()  # first, since an endpoint's replies may end the agents' work
        if trial.is_left_out:
            print(f"left out: {trial.name}, {trial.distance:.2f}x from the roofline")
        elif trial.is_done:
            print(f"done: {trial.name}")
        else:
            lines = [f"open: {file}" for file in waiting]
            print(*lines or [f"needs the GPU: {trial.name}"], sep="\n")


def tokens(trial, tokenizer):
    """Of every request's messages and schema, and of every reply."""
    texts = []
    for file in trial.run.path.glob("exchange/*.request.json"):
        body, reply = json.loads(file.read_text()), Path(str(file).replace(".request.", ".reply."))
        texts += [message["content"] for message in body["messages"]]
        texts.append(json.dumps(body["response_format"]["json_schema"]["schema"]))
        if reply.exists():
            completion = chat.read(reply.read_text())
            texts.append(completion.text if completion else reply.read_text())
    return sum(len(tokenizer.encode(text).ids) for text in texts)


def row(trial, plan, arguments, tokenizer):
    start, cases = trial.read("start") or {}, trial.read("gain") or []
    account = trial.replay() if trial.have_agents_lost else trial.result and trial.result.agents
    speedups = [case["speedup"] for case in cases] or [1.0]
    times = {key: sum(case[key] for case in cases) for key in ("baseline_ms", "optimized_ms")}
    return {
        "name": trial.name,
        "outcome": "improved" if cases else "kept" if trial.is_done else "failed",
        "speedup": f"{statistics.geometric_mean(speedups):.3f}",
        **{key: f"{time_ms:.4f}" if cases else "" for key, time_ms in times.items()},
        "engine_s": f"{trial.read('seconds') or 0:.1f}",
        **{key: start.get(key, "") for key in ("gpu", "torch")},
        "commit": arguments.commit or plan["commit"],
        "baseline_commit": plan["commit"],
        "tokens": tokens(trial, tokenizer),
        "tokenizer": TOKENIZER,
        "model": plan["settings"]["llm"],
        "baseline_from_limit": f"{start['distance']:.2f}" if start.get("distance") else "",
        "ending": account.ending if account else "",
    }


def report(arguments):
    """Anywhere: writes the rows. A target that failed or is unfinished counts as 1.0."""
    from tokenizers import Tokenizer

    plan, trials = load(arguments.state)
    trials = [trial for trial in trials if not trial.is_left_out]
    if not any((trial.read("start") or {}).get("gpu") for trial in trials):
        sys.exit("nothing has been measured on a GPU")
    tokenizer = Tokenizer.from_pretrained(TOKENIZER)
    rows = [row(trial, plan, arguments, tokenizer) for trial in trials]
    write_csv(arguments.out, rows)
    for suite in SUITES:
        if own := [each for each in rows if suite_of(each["name"]) == suite]:
            print(f"{suite}: {summarize(own)}")


def summarize(rows):
    far = sum(float(each["baseline_from_limit"] or 0) >= MIN_ROOFLINE_RATIO for each in rows)
    gain = statistics.geometric_mean(float(each["speedup"]) for each in rows)
    spent = [each["tokens"] for each in rows]
    return (
        f"{len(rows)} targets, {far} of them {MIN_ROOFLINE_RATIO}x or more from the roofline: "
        f"{gain:.3f}x, with {statistics.mean(spent):,.0f} tokens a target, at most {max(spent):,}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    commands, flags = parser.add_subparsers(required=True), {}
    for function in (begin, measure, status, report):
        command = commands.add_parser(function.__name__, help=function.__doc__)
        command.add_argument("state", type=Path, help="a folder, which may move between machines")
        command.set_defaults(run=function)
        flags[function] = command.add_argument
    flags[begin]("--commit", required=True)
    flags[begin]("--llm", required=True, help="the model that will answer")
    flags[begin]("--targets", type=Path, default=Path(__file__).with_name("targets.txt"))
    flags[begin]("--suites", nargs="+", choices=SUITES, default=SUITES[:1])
    flags[begin]("--rounds", type=int, default=2)
    flags[begin]("--budget", type=float, default=300.0, help="seconds, for each step of a target")
    flags[measure]("--jobs", type=int, default=8, help="targets at once, at most")
    flags[measure]("--seconds", type=float, default=1e9, help="no target is begun after this")
    flags[report]("out")
    flags[report]("--commit", help="of the agents' steps, if that is not the baseline's")
    arguments = parser.parse_args()
    arguments.run(arguments)


if __name__ == "__main__":
    main()
