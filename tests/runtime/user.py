"""Uses patched checkouts with plain torch.compile in many ways, and prints what happened."""

import json
import logging
import os
import runpy
import shutil
import statistics
import sys
import time
from pathlib import Path
from unittest import mock

import torch
from torch._dynamo.utils import counters
from torch._inductor.codecache import PyCodeCache

from kernelopt.engine.worker.system import interpreter

interpreter.install()
for name in [name for name in sys.modules if name.startswith("kernelopt")]:
    sys.modules[name] = None  # from here on, importing it fails

STATIC, DYNAMIC, IN_PLACE, SCRATCH = map(Path, sys.argv[1:])
FOLDER = "kernelopt_replacements"
messages = []
logging.getLogger("kernelopt").addFilter(lambda record: messages.append(record.getMessage()))


def load(checkout):
    """Runs the checkout's model as a fresh process would, with a folder of its own."""
    for name in [name for name in sys.modules if name.startswith(FOLDER)]:
        del sys.modules[name]
    with mock.patch.object(sys, "path", [str(checkout), *sys.path]):
        return runpy.run_path(str(checkout / "net.py"))


def last_wrapper():
    return [m for m in PyCodeCache.modules if hasattr(m, "call")][-1]


def use(*checkouts, batches=(20,), env=None, **options):
    """Imports each checkout's model, and runs the last. Earlier uses' runtimes are set aside."""
    runtimes = getattr(PyCodeCache, "_kernelopt_runtimes", {})
    for runtime in runtimes.values():
        runtime.enabled = runtime.folder.parent in checkouts
        runtime.hits.clear()
    torch._dynamo.reset()
    counters.clear()
    messages.clear()
    with mock.patch.dict(os.environ, env or {}), torch.no_grad():
        for checkout in checkouts:
            build = load(checkout)["build"]
        model = build()[0].eval()
        compiled = torch.compile(model, **options)
        try:
            for batch in batches:
                inputs = build(batch)[1]
                torch.testing.assert_close(compiled(*inputs), model(*inputs))
        except RuntimeError as error:
            return {"raised": str(error)}
    return {
        "hits": sum(runtime.hits.total() for runtime in PyCodeCache._kernelopt_runtimes.values()),
        "log": list(messages),
        "status": PyCodeCache._kernelopt_runtimes[checkouts[-1] / FOLDER].status(),
        "from_cache": counters["inductor"]["fxgraph_cache_hit"] > 0,
        "wrapper": Path(last_wrapper().__file__).read_text(),
    }


def copy(name, file="targets/*.json", edit=lambda text: text):
    checkout = shutil.copytree(STATIC, SCRATCH / name)
    [path] = (checkout / FOLDER).glob(file)
    path.write_text(edit(path.read_text()))
    return checkout


def use_unmatched(model, *inputs):
    """How much of a compile from the cache the runtime takes, for a model that it does not fit."""
    runtime = PyCodeCache._kernelopt_runtimes[STATIC / FOLDER]
    for other in PyCodeCache._kernelopt_runtimes.values():
        other.enabled = other is runtime
    runtime.misses.clear()
    shares = []
    for _ in range(6):
        torch._dynamo.reset()
        started = time.process_time()
        with torch.no_grad():
            torch.compile(model)(*inputs)
        compile_s = time.process_time() - started
        source = Path(last_wrapper().__file__).read_text()
        started = time.process_time()
        runtime.edit(source, source.split("\n"), {})
        shares.append((time.process_time() - started) / compile_s)
    share = statistics.median(shares[1:])  # the first compile fills the cache
    return {"share": share, "misses": list(runtime.misses), "wrapper": source}


def use_on_shared_memory():
    """Past Dynamo, whose guards would compile again for inputs that overlap."""
    model, inputs = load(IN_PLACE)["in_place"]()
    runtime = PyCodeCache._kernelopt_runtimes[IN_PLACE / FOLDER]
    with torch.no_grad():
        torch.compile(model)(*inputs)
    apart = runtime.hits.total()
    both = torch.ones(2, 20, 24)
    last_wrapper().call([*both])
    assert sorted(half.unique().item() for half in both) == [1, 20]
    return {"hits": [apart, runtime.hits.total()], "misses": list(runtime.misses)}


facts = {
    "cold": use(STATIC),
    "cached": use(STATIC, batches=(20, 20)),
    "disabled": use(STATIC, env={"KERNELOPT_DISABLE": "1"}),
    "other batch": use(STATIC, batches=(21, 22), dynamic=False),
    "strict": use(STATIC, batches=(21,), env={"KERNELOPT_STRICT": "1"}),
    "dynamic": use(DYNAMIC, batches=(20, 19, 19, 20), dynamic=True),
    "two copies": use(STATIC, copy("twin")),
    "behind a copy that misses": use(
        copy("inner"), copy("outer", edit=lambda t: t.replace('"guard": "', '"guard": "x'))
    ),
    "without bodies": use(copy("older", edit=lambda text: text.replace('"bodies"', '"unread"'))),
    "other torch": use(copy("torch", edit=lambda text: text.replace(torch.__version__, "2.0.0"))),
    "broken data": use(copy("data", edit=lambda text: text[:50])),
    "broken kernel": use(copy("kernel", "kernels/*mul*.py", edit=lambda text: text + "(")),
}
facts["another model"] = use_unmatched(lambda x: (x @ x.T).softmax(0).sum(1), torch.randn(20, 24))
namesake, inputs = load(STATIC)["build"](batch=23)
facts["the same names"] = use_unmatched(namesake, *inputs)
facts["shared memory"] = use_on_shared_memory()
print(json.dumps(facts))
