import helion
import helion.language as hl
import torch


def _kernelopt_describe(value):
    """A call's arguments, apart from their floating-point values."""
    import torch

    if type(value) in (torch.Tensor, torch.nn.Parameter):
        layout = f"{list(value.shape)}{list(value.stride())}"
        return str(value.dtype)[6:] + layout + ("+unaligned" if value.data_ptr() % 16 else "")
    if isinstance(value, (tuple, list)):
        return f"({', '.join(map(_kernelopt_describe, value))})"
    if value is None or isinstance(value, (int, str, torch.dtype)):
        return repr(value)
    return "float" if isinstance(value, float) else "?"


def _kernelopt_pin(*, arguments, gpu, version, config):
    """Gives a Helion kernel `config` where it was verified. All other calls go on as before."""
    import importlib.metadata

    import helion
    import torch

    def on_verified_gpu(args):
        tensors = filter(torch.is_tensor, torch.utils._pytree.tree_leaves(args))
        cards = {torch.cuda.get_device_name(t.device) if t.is_cuda else None for t in tensors}
        return cards == {gpu}

    def decorate(kernel):
        installed = {each.version for each in importlib.metadata.distributions(name="helion")}
        if installed != {version} or kernel.settings.backend != "triton":
            return kernel
        pinned = helion.kernel(
            kernel.fn, config=config, key=kernel._key_fn, settings=kernel.settings
        )
        bind, cache_key = kernel.bind, helion.Kernel._fast_dispatch_key
        is_compiling, tensor_types = torch.compiler.is_compiling, (torch.Tensor, torch.nn.Parameter)

        def choose(args):
            if is_compiling() or torch._guards.TracingContext.try_get():
                return bind(args)  # torch.compile makes other code of it
            whole = kernel.normalize_args(*args)
            is_verified = _kernelopt_describe(whole) == arguments and on_verified_gpu(whole)
            return pinned.bind(args) if is_verified else bind(args)

        def key_with_alignment(args):
            """Helion binds once for each key, and its own does not tell alignments apart."""
            key = cache_key(kernel, args)
            if key is not None and not is_compiling():
                for argument in args:  # every call pays for this loop, so it is a bare one
                    if type(argument) in tensor_types and argument.data_ptr() % 16:
                        return key, "unaligned"
            return key

        kernel.bind, kernel._fast_dispatch_key = choose, key_with_alignment
        return kernel

    return decorate


@_kernelopt_pin(
    arguments="(float32[64][1])",
    gpu=None,
    version="1.4.0",
    config=helion.Config(
        block_sizes=[32],
        num_warps=2,
    ),
)
@helion.kernel(config=helion.Config(block_sizes=[16]))
def add_one(x):
    out = torch.empty_like(x)
    for tile in hl.tile(x.size(0)):
        out[tile] = x[tile] + 1
    return out
