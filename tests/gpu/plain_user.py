"""What a user's program does on the follow-up branch: `python plain_user.py BATCH`."""

import importlib
import json
import statistics
import sys

import torch
from torch._dynamo.utils import counters
from torch.profiler import ProfilerActivity, profile

sys.modules["kernelopt"] = None  # importing it now fails
sys.path.insert(0, ".")
model = importlib.import_module("model").Model().cuda()
clips = torch.rand(int(sys.argv[1]), 16, 64, 128, 128, device="cuda")
compiled = torch.compile(model)
torch.testing.assert_close(compiled(clips), model(clips))

times = []
for _ in range(30):
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    compiled(clips)
    end.record()
    end.synchronize()
    times.append(start.elapsed_time(end))
with profile(activities=[ProfilerActivity.CUDA]) as trace:
    compiled(clips)
    torch.cuda.synchronize()
names = [event.name for event in trace.events()]
facts = {
    "ms": statistics.median(times),
    "kernels": [name for name in names if name.startswith(("kernelopt_", "triton_"))],
    "from_cache": counters["inductor"]["fxgraph_cache_hit"] > 0,
}
print(json.dumps(facts))
