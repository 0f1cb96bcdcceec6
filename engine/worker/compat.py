"""Plain names for the private parts of torch that the worker uses, in torch 2.11 to 2.16.

No other module names such a part, so a new torch release can break only this one. Dynamo and
Inductor are imported on first use: they are slow to import, and they import Triton, which must
wait until `TRITON_INTERPRET` is set. Each lookup returns torch's own object, so that a patch to it
takes effect.
"""

import contextlib
import functools
import logging
import operator
import pkgutil
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._subclasses import fake_tensor
from torch.utils import _python_dispatch, _pytree


def _lazy(path: str) -> Callable[[], Any]:
    """Return a function that imports and returns the `module:name` at `path`."""
    return functools.partial(pkgutil.resolve_name, path)


def _lazy_function(path: str) -> Callable[..., Any]:
    return lambda *args: pkgutil.resolve_name(path)(*args)


# `import torch` has loaded these already.
FakeTensor = fake_tensor.FakeTensor
TorchDispatchMode = _python_dispatch.TorchDispatchMode
disable_dispatch_modes = _python_dispatch._disable_current_modes
disable_torch_function = torch._C.DisableTorchFunction
tree_leaves, tree_map, tree_map_only = _pytree.tree_leaves, _pytree.tree_map, _pytree.tree_map_only
copy_each = torch._foreach_copy_
NATIVE_NAMES = {torch: dir(torch._C._VariableFunctions), torch.Tensor: dir(torch._C.TensorBase)}
call_after_cuda_init: Callable[[Callable[[], None]], None] = torch.cuda._lazy_call
native_synchronize = getattr(torch._C, "_cuda_synchronize", None)  # a CPU build has none

# These are attributes of modules, compiled functions and operators.
COMPILED_CALL, ORIGINAL_MODULE = "_compiled_call_impl", "_orig_mod"
FORWARD_METHODS = ("_call_impl", "_wrapped_call_impl", "forward", "__call__")
WEIGHT_DICTS = {"_parameters", "_buffers"}
get_uncompiled_call = operator.attrgetter("_call_impl")
get_own_modules, get_own_buffers = operator.attrgetter("_modules"), operator.attrgetter("_buffers")
get_operator_parameters = operator.attrgetter("_schema.arguments")

get_dynamo_config = _lazy("torch._dynamo:config")
get_stance = _lazy("torch._dynamo.eval_frame:_stance.stance")
get_compile_callbacks = _lazy("torch._dynamo.callback:callback_handler")
get_compile_triggers = _lazy("torch._dynamo.callback:CallbackTrigger")
skip_code = _lazy_function("torch._dynamo.eval_frame:skip_code")
get_seen_shapes = _lazy_function("torch._dynamo.pgo:get_code_state")
forget_seen_shapes = _lazy_function("torch._dynamo.pgo:reset_code_state")

import_inductor = _lazy("torch._inductor.compile_fx:")
import_triton_helpers = _lazy("torch._inductor.runtime.triton_helpers:")
get_wrapper_cache = _lazy("torch._inductor.codecache:PyCodeCache")
get_inductor_config = _lazy("torch._inductor.config:")
get_line_maps = _lazy("torch._inductor.codecache:PyCodeCache.linemaps")
get_max_blocks = _lazy("torch._inductor.runtime.hints:TRITON_MAX_BLOCK")
get_benchmarker = _lazy("torch._inductor.runtime.benchmarking:benchmarker")
get_autotuner_class = _lazy("torch._inductor.runtime.triton_heuristics:CachingAutotuner")
get_triton_scheduling = _lazy("torch._inductor.codegen.triton:TritonScheduling")
make_cpp_scheduling = _lazy_function("torch._inductor.codegen.cpp:CppScheduling")
make_inductor_backend = _lazy_function("torch:_TorchCompileInductorWrapper")
list_mode_options = _lazy_function("torch._inductor:list_mode_options")
expand_options = _lazy_function("torch._inductor.compile_fx:get_patched_config_dict")
hash_torch = _lazy_function("torch._inductor.codecache:torch_key")
use_torchs_ptxas = _lazy_function("torch._inductor.runtime.compile_tasks:_set_triton_ptxas_path")


def wrap_config_compiles(decorator: Callable[[Any], Any]) -> None:
    """Decorate the method with which Inductor's autotuner compiles one config of a kernel."""
    autotuner = get_autotuner_class()
    autotuner._precompile_config = decorator(autotuner._precompile_config)


def watch_wrapper_loads(on_load: Callable[[str, Any], None]) -> None:
    """Call `on_load(path, module)` once Inductor and the hooks so far have loaded a wrapper."""
    cache = get_wrapper_cache()
    stock = cache.load_by_key_path

    def load(key: str, path: str, linemap: Any = None, attrs: Any = None, **rest: Any) -> Any:
        module = stock(key, path, linemap, attrs, **rest)
        if attrs is not None:
            on_load(path, module)
        return module

    cache.load_by_key_path = staticmethod(load)


@contextlib.contextmanager
def override_operator(name: str, kernel: Callable[..., Any], dispatch_key: str) -> Iterator[None]:
    """Replace an ATen kernel for a while, in eager code and in Inductor's wrappers alike."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            library.impl(name, kernel, dispatch_key)
        yield


def stop_recording_cuda_graphs() -> None:
    """Make Inductor run its wrappers directly, while it still writes them as for CUDA graphs."""
    graph = pkgutil.resolve_name("torch._inductor.output_code:CompiledFxGraph")
    finish, make_flag = graph.post_compile, _lazy_function("torch._inductor.utils:BoxedBool")

    def finish_directly(self: Any, inputs: Any, constants: Any, options: dict[str, Any]) -> None:
        finish(self, inputs, constants, {**options, "cudagraphs": make_flag(False)})

    graph.post_compile = finish_directly


def keep_line_maps_of_partitions() -> None:
    """Keep the source of each launch in a CUDA graph's partition, which Inductor would drop."""
    mark = pkgutil.resolve_name("torch._inductor.utils:LineContext")
    wrapper = pkgutil.resolve_name("torch._inductor.codegen.wrapper:PythonWrapperCodegen")

    def define(self: Any, name: str, code: Any) -> None:
        sources = dict(code.line_map)
        for number, line in enumerate(code.value.rstrip().split("\n"), 1):
            marks = [mark(sources[number])] if number in sources else []
            self.subgraph_definitions.writelines([*marks, line])

    wrapper.define_subgraph_launcher_fn = define


def extend_graph_keys(describe: Callable[[list[torch.fx.Node]], str]) -> None:
    """Add `describe(nodes)` to the key under which AOTAutograd and Inductor cache each graph."""
    details = pkgutil.resolve_name("torch._inductor.codecache:FxGraphHashDetails")
    stock = details.__init__

    def collect(self: Any, gm: torch.fx.GraphModule | None, *args: Any, **rest: Any) -> None:
        stock(self, gm, *args, **rest)
        if gm is not None:
            graphs = (it.graph for it in gm.modules() if isinstance(it, torch.fx.GraphModule))
            self.kernelopt = describe([node for graph in graphs for node in graph.nodes])

    details.__init__ = collect


def enable_compile_logs() -> list[logging.Logger]:
    """Make Dynamo log each graph break and recompile, and return the loggers."""
    _lazy("torch._logging:set_logs")()(graph_breaks=True, recompiles=True)
    names = ("symbolic_convert.__graph_breaks", "guards.__recompiles")
    return [logging.getLogger(f"torch._dynamo.{name}") for name in names]


def enter_ddp_forward(wrapper: Any) -> None:
    """Make Dynamo compile from now on as it does within this DDP wrapper's forward pass."""
    torch.nn.parallel.DistributedDataParallel._active_ddp_module = wrapper


def sleep_on_gpu(cycles: int) -> None:
    """Queue a kernel that spins, which gives the host a head start on the launches after it."""
    torch.cuda._sleep(cycles)
