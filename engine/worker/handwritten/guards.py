# mypy: ignore-errors
"""What a guard or a pin needs at run time. It is copied into the user's file as it stands here."""

_kernelopt_cache = {}


def _kernelopt_fingerprint(subject, scope=None) -> str:
    """Hash a kernel, or a launching function's code, with all the code and constants it uses.

    Comments, docstrings, layout and kernelopt's own guards do not count.
    """
    import ast
    import enum
    import hashlib
    import inspect
    import linecache
    import sys

    import torch

    libraries = {"triton", "helion", "torch", "numpy", *sys.stdlib_module_names}
    # Where jit functions, autotuners, heuristics, constants and partials keep what matters.
    fields = "fn configs keys reset_to_zero restore_value values value name func args keywords"
    fields += " __wrapped__ __func__"
    parts, seen, files = set(), set(), {}

    def spell(node):
        if isinstance(node, list):
            return [*filter(None, map(spell, node))]
        if not isinstance(node, ast.AST):
            return repr(node)
        is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        if is_docstring or getattr(getattr(node, "func", 0), "id", "").startswith("_kernelopt"):
            return None
        children = [(name, spell(v)) for name, v in ast.iter_fields(node) if v not in (None, [])]
        return type(node).__name__, children

    def look_up(node, names):
        """Return `[value]` for a dotted name, or `[]` if it is local or inside a library."""
        if isinstance(node, ast.Name):
            return [names[node.id]] if node.id in names else []
        owners = look_up(node.value, names) if isinstance(node, ast.Attribute) else []
        ours = (o for o in owners if not (inspect.ismodule(o) and package(o) in libraries))
        return [getattr(owner, node.attr) for owner in ours if hasattr(owner, node.attr)]

    def package(value):
        module = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", None)
        return (module or "builtins").partition(".")[0]

    def choices(node):
        """Return what a grid expression may stand for, but for tuples, which are arguments."""
        if type(node) is ast.IfExp:
            return choices(node.body) + choices(node.orelse)
        return [] if type(node) in (ast.Tuple, ast.List) else [node]

    def follow(code, names, is_launcher=False):
        if (file := code.co_filename) not in files:
            linecache.checkcache(file)
            tree = ast.parse("".join(linecache.getlines(file, names)))
            files[file] = [n for n in ast.walk(tree) if type(n) in (ast.FunctionDef, ast.Lambda)]
        found = [
            node
            for node in files[file]
            if getattr(node, "name", "<lambda>") == code.co_name
            and [*getattr(node, "decorator_list", ()), node][0].lineno == code.co_firstlineno
        ]
        if not found:
            raise LookupError(f"{code.co_name} has no source")
        for function in found:
            parts.add(repr(spell(function)))
            body = function.body if isinstance(function.body, list) else [function.body]
            nodes = [node for part in body for node in ast.walk(part)]
            local = {n.arg for n in (*ast.walk(function.args), *nodes) if type(n) is ast.arg}
            local |= {n.id for n in nodes if type(n) is ast.Name and type(n.ctx) is ast.Store}
            outer = {name: value for name, value in names.items() if name not in local}
            launches = [n.func for n in nodes if type(getattr(n, "func", 0)) is ast.Subscript]
            # No argument shows what a grid function does, so its code counts as launched.
            grids = {n.id for it in launches for n in choices(it.slice) if type(n) is ast.Name}
            for node in (n for n in nodes if type(n) in (ast.Assign, ast.AnnAssign) and n.value):
                if getattr(getattr(node, "target", 0) or node.targets[0], "id", "") in grids:
                    launches += choices(node.value)
            launches += [n for n in nodes if type(n) in (ast.Lambda, ast.FunctionDef)]
            launched = {node for launch in launches for node in ast.walk(launch)}
            for node in nodes:
                for value in look_up(node, outer):
                    # A launching function's other values reach the guard as arguments.
                    if not is_launcher or node in launched or hasattr(value, "fn"):
                        parts.add(repr((ast.unparse(node), describe(value))))

    def describe(value):
        if value is None or isinstance(value, (int, float, str, range, enum.Enum, torch.dtype)):
            return repr(value)
        if isinstance(value, (tuple, list)):
            return getattr(value, "_fields", ()), [*map(describe, value)]
        if isinstance(value, (set, frozenset)):
            return sorted(repr(describe(item)) for item in value)
        if hasattr(type(value), "all_kwargs"):  # a triton.Config
            return describe([value.all_kwargs(), value.pre_hook])
        if hasattr(type(value), "items"):
            return describe([*value.items()])
        is_named = inspect.ismodule(value) or inspect.isclass(value) or inspect.isroutine(value)
        if is_named and package(value) in libraries:
            return value.__name__, package(value) == "torch" and str(torch.__version__)
        if inspect.ismodule(value):
            return "module"
        if inspect.isclass(value) or inspect.isfunction(value):
            if value not in seen:
                seen.add(value)
                parts.add(repr((value.__name__, describe_definition(value))))
            return value.__name__
        found = {name: getattr(value, name) for name in fields.split() if hasattr(value, name)}
        is_data = not is_named and "fn" not in found and package(value) not in libraries
        return describe(getattr(value, "__dict__", found) if is_data else found)

    def describe_definition(value):
        if inspect.isclass(value):
            methods = (getattr(it, "fn", it) for it in vars(value).values())
            written = (f for f in methods if inspect.isfunction(f) and package(f) not in libraries)
            own = [f for f in written if not f.__code__.co_filename.startswith("<")]
            return describe([own, getattr(value, "_fields", ()), getattr(value, "hash_attrs", ())])
        cells = (cell.cell_contents for cell in value.__closure__ or ())
        enclosed = dict(zip(value.__code__.co_freevars, cells, strict=True))
        follow(value.__code__, {**value.__globals__, **enclosed})
        return describe([value.__defaults__, value.__kwdefaults__])

    try:
        if scope is None:
            parts.add(repr(describe(subject)))
        else:
            follow(subject, scope, is_launcher=True)
    except Exception:  # noqa: BLE001 - whatever cannot be read, the launch goes on unedited
        return "unknown"
    total = 0
    for part in parts:  # with XOR, kernelopt can add its own edit's parts on another machine
        total ^= int(hashlib.sha256(part.encode()).hexdigest()[:16], 16)
    return f"{total:016x}"


def _kernelopt_overlap(tensors) -> tuple:
    """Return the pairs of tensors that share memory: their positions, and the bytes between."""
    spans, pairs = [], []
    for second, tensor in enumerate(tensors):
        start, size = tensor.data_ptr(), tensor.nbytes
        if not tensor.is_contiguous():
            steps = zip(tensor.shape, tensor.stride(), strict=True)
            size = (1 + sum((n - 1) * stride for n, stride in steps)) * tensor.itemsize
        for first, low, high in spans:
            if low < start + size and start < high:
                pairs.append((first, second, start - low))
        spans.append((second, start, start + size))
    return tuple(pairs)


def _kernelopt_matches(value, verified, tensors):
    """Compare one argument of a launch with what was verified, and collect its tensors."""
    import torch

    if isinstance(value, torch.Tensor):
        if type(value) not in (torch.Tensor, torch.nn.Parameter):
            return False
        tensors.append(value)
        strides = () if value.is_contiguous() else (value.stride(),)
        return (value.dtype, *value.shape, *strides) == verified
    if isinstance(verified, str):
        if not hasattr(value, "fn"):
            return str(value) == verified
        if value.fn not in _kernelopt_cache:  # a jit function
            _kernelopt_cache[value.fn] = _kernelopt_fingerprint(value)
        return _kernelopt_cache[value.fn] == verified
    if isinstance(value, (tuple, list)) and isinstance(verified, (tuple, list)):
        if {*map(type, value)} == {int}:  # a grid, or strides
            return tuple(value) == tuple(verified)
        each = map(_kernelopt_matches, value, verified, [tensors] * len(value))
        return len(value) == len(verified) and all(each)
    return value == verified


def _kernelopt_is_tuned_for(
    *arguments, overlap=(), jit_functions=(), gpu, triton_version, fingerprint
):
    """Whether a launch is one that kernelopt verified, of the same code on the same GPU.

    `jit_functions` only tells `kernelopt check` where those among the arguments are defined.
    """
    import torch

    if torch.compiler.is_compiling():
        return False
    import sys

    import triton

    tensors = []
    for value, verified in arguments:  # every launch pays for this, so usual cases make no call
        kind = type(value)
        if kind is torch.Tensor and value.is_contiguous():
            if (value.dtype, *value.shape) != verified:
                return False
            tensors.append(value)
        elif kind is int:
            if value != verified:
                return False
        elif not (kind is verified is float) and not _kernelopt_matches(value, verified, tensors):
            return False
    if triton.__version__ != triton_version or _kernelopt_overlap(tensors) != overlap:
        return False
    caller = sys._getframe(1)
    key = caller.f_code, tensors[0].get_device() if tensors else None
    if (known := _kernelopt_cache.get(key)) is None:
        here = torch.cuda.get_device_name() if torch.cuda.is_initialized() else None
        code = _kernelopt_fingerprint(caller.f_code, caller.f_globals)
        known = _kernelopt_cache[key] = here, code
    return known[0] == gpu and fingerprint.startswith(known[1])


def _kernelopt_describe(value, tensors) -> str:
    """Spell a call's arguments, apart from their floating-point values, and collect its tensors."""
    import torch

    if type(value) in (torch.Tensor, torch.nn.Parameter):
        tensors.append(value)
        layout = f"{list(value.shape)}{list(value.stride())}"
        return str(value.dtype)[6:] + layout + ("+unaligned" if value.data_ptr() % 16 else "")
    if isinstance(value, (tuple, list)):
        return f"({', '.join(_kernelopt_describe(item, tensors) for item in value)})"
    if value is None or isinstance(value, (int, str, torch.dtype)):
        return repr(value)
    return "float" if isinstance(value, float) else "?"


def _kernelopt_pin(*, arguments, overlap=(), gpu, version, triton_version, fingerprint, config):
    """Give a Helion kernel `config` where it was verified. All other calls go on as before."""
    import functools
    import importlib.metadata

    import helion
    import torch
    import triton

    def decorate(kernel):
        installed = {each.version for each in importlib.metadata.distributions(name="helion")}
        versions = (installed, triton.__version__)
        if versions != ({version}, triton_version) or kernel.settings.backend != "triton":
            return kernel
        pinned = helion.kernel(
            kernel.fn, config=config, key=kernel._key_fn, settings=kernel.settings
        )
        bind, cache_key = kernel.bind, helion.Kernel._fast_dispatch_key
        is_compiling, tensor_types = torch.compiler.is_compiling, (torch.Tensor, torch.nn.Parameter)

        @functools.cache  # at the first call, since its helpers may be defined below it
        def is_unchanged():
            return fingerprint.startswith(_kernelopt_fingerprint(kernel))

        def choose(args):
            if is_compiling() or torch._guards.TracingContext.try_get():
                return bind(args)  # torch.compile makes other code of it
            tensors = []
            is_verified = (
                _kernelopt_describe(kernel.normalize_args(*args), tensors) == arguments
                and _kernelopt_overlap(tensors) == overlap
                and {torch.cuda.get_device_name(t.device) if t.is_cuda else None for t in tensors}
                == {gpu}
                and is_unchanged()
            )
            return pinned.bind(args) if is_verified else bind(args)

        def key_with_addresses(args):
            """Helion binds once for each key, and its own sees neither alignment nor overlap."""
            key = cache_key(kernel, args)
            if key is None or is_compiling():
                return key
            tensors = []
            for argument in args:  # every call pays for this loop, so it is a bare one
                if type(argument) in tensor_types:
                    if argument.data_ptr() % 16:
                        return key, "unaligned"
                    tensors.append(argument)
                elif isinstance(argument, (tuple, list)):
                    key = key, _kernelopt_describe(argument, tensors)
            return (key, _kernelopt_overlap(tensors)) if tensors[1:] else key

        kernel.bind, kernel._fast_dispatch_key = choose, key_with_addresses
        return kernel

    return decorate
