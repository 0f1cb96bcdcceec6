"""Writes the CUDA wrappers that Inductor would generate for each layer, with no GPU.

    python -m tests.engine.codegen.cuda_kernels.codegen FOLDER [LAYER…]

It stands in for torch.cuda and Triton's driver, so it needs a process of its own.
"""

import sys
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from torch._inductor import compile_fx, config, graph
from torch._inductor.fx_passes import joint_graph
from torch._subclasses import fake_tensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_map_only
from triton.backends.compiler import GPUTarget

from tests.engine.codegen.cuda_kernels.layers import CASES

CUDA = torch.device("cuda", 0)
H100 = SimpleNamespace(
    name="NVIDIA H100",
    gcnArchName="NVIDIA H100",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    total_memory=80 << 30,
    L2_cache_size=50 << 20,
    shared_memory_per_block=48 << 10,
    shared_memory_per_block_optin=227 << 10,
    shared_memory_per_multiprocessor=228 << 10,
)


class Generated(BaseException):
    """Carries a wrapper's source out of the compiler, before anything is loaded."""


def pretend_to_have_a_gpu():
    answers = {
        "_get_device_properties": H100,
        "is_available": True,
        "is_bf16_supported": True,
        "current_device": 0,
        "device_count": 1,
        "get_rng_state": torch.zeros(16, dtype=torch.uint8),
        "set_rng_state": None,
        "synchronize": None,
        "_lazy_init": None,
        "_exchange_device": 0,
        "_maybe_exchange_device": 0,
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    target = GPUTarget("cuda", 90, 32)
    driver = SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: 0)
    triton.runtime.driver.set_active(driver)
    fake_tensor.FakeTensorMode.avoid_device_init = True
    fake_tensor.init_gpu_context = lambda *_: None  # torch 2.11 ignores that flag
    joint_graph.lazy_init = lambda *_: None  # its patterns, for attention, need a real device

    def stop_at_the_source(lowering):
        raise Generated(lowering.codegen()[0].value)

    graph.GraphLowering.compile_to_module = stop_at_the_source
    config.joint_graph_constant_folding = False  # it would compute on the device
    config.compile_threads, config.force_disable_caches = 1, True


def wrapper_of(case):
    # Autograd needs a real device, so the graph is traced on the CPU and then moved.
    with fake_tensor.FakeTensorMode():
        traced = make_fx(lambda x: case.run(x))(torch.empty(case.shape, dtype=case.dtype))
    for node in traced.graph.nodes:
        node.kwargs = tree_map_only(torch.device, lambda _: CUDA, dict(node.kwargs))
        node.meta.clear()
    traced.recompile()
    mode = fake_tensor.FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True)
    with mode:
        x = torch.empty(case.shape, dtype=case.dtype, device=CUDA)
    try:
        with torch.no_grad(), torch._guards.tracing(torch._guards.TracingContext(mode)):
            compile_fx.compile_fx(traced, [x])
    except Generated as generated:
        return generated.args[0]


def main(folder, *names):
    pretend_to_have_a_gpu()
    for name in names or CASES:
        Path(folder, f"{name}.py").write_text(wrapper_of(CASES[name]))


if __name__ == "__main__":
    main(*sys.argv[1:])
