# mypy: ignore-errors
"""What a guard or a pin needs at run time. A user's file gets the parts that it calls.

They are copied as they stand here, so this file is formatted to black's default width.
The file imports torch itself, since its guards name dtypes.
"""

import torch

_kernelopt_cache = {}


def _kernelopt_fingerprint(subject, scope=None) -> str:
    """Hash a kernel, or a launching function, with the code and constants it uses."""
    import ast
    import enum
    import hashlib
    import inspect
    import linecache
    import sys

    libraries = {"triton", "helion", "torch", "numpy", *sys.stdlib_module_names}
    # Where jit functions, autotuners, heuristics and partials keep what matters.
    fields = "fn configs keys reset_to_zero restore_value values value name func args"
    fields = f"{fields} keywords __wrapped__ __func__".split()
    plain = (type(None), int, float, str, range, enum.Enum, torch.dtype)
    functions, parts, seen, files = (ast.FunctionDef, ast.Lambda), set(), set(), {}

    def spell(node):  # without comments, docstrings, layout and these guards
        if isinstance(node, list):
            return [*filter(None, map(spell, node))]
        if not isinstance(node, ast.AST):
            return repr(node)
        is_guard = getattr(getattr(node, "func", 0), "id", "").startswith("_kernelopt")
        if is_guard or (type(node) is ast.Expr and type(node.value) is ast.Constant):
            return None
        given = ((k, v) for k, v in ast.iter_fields(node) if v not in (None, []))
        return type(node).__name__, [(k, spell(v)) for k, v in given]

    def package(it):
        name = it.__name__ if inspect.ismodule(it) else getattr(it, "__module__", None)
        return (name or "builtins").partition(".")[0]

    def is_ours(it):
        return package(it) not in libraries

    def look_up(node, names):  # [] for a local name, or one inside a library
        if isinstance(node, ast.Name):
            return [names[node.id]] if node.id in names else []
        found = look_up(node.value, names) if isinstance(node, ast.Attribute) else []
        ours = (o for o in found if not inspect.ismodule(o) or is_ours(o))
        return [getattr(it, node.attr) for it in ours if hasattr(it, node.attr)]

    def choices(node):  # of a grid, but for tuples, which are arguments
        if type(node) is ast.IfExp:
            return choices(node.body) + choices(node.orelse)
        return [] if type(node) in (ast.Tuple, ast.List) else [node]

    def find_launched(nodes):  # no argument shows what a grid function does
        found = [n.func for n in nodes if type(getattr(n, "func", 0)) is ast.Subscript]
        grids = {n.id for f in found for n in choices(f.slice) if type(n) is ast.Name}
        for n in nodes:
            if type(n) in (ast.Assign, ast.AnnAssign) and n.value:
                name = getattr(getattr(n, "target", 0) or n.targets[0], "id", "")
                found += choices(n.value) if name in grids else []
        found += [n for n in nodes if type(n) in functions]
        return {node for part in found for node in ast.walk(part)}

    def follow(code, names, is_launcher=False):
        if (file := code.co_filename) not in files:
            linecache.checkcache(file)
            files[file] = {}
            for n in ast.walk(ast.parse("".join(linecache.getlines(file, names)))):
                if type(n) in functions:
                    line = [*getattr(n, "decorator_list", ()), n][0].lineno
                    key = getattr(n, "name", "<lambda>"), line
                    files[file].setdefault(key, []).append(n)
        for f in files[file][code.co_name, code.co_firstlineno]:
            parts.add(repr(spell(f)))
            body = f.body if isinstance(f.body, list) else [f.body]
            nodes = [node for part in body for node in ast.walk(part)]
            local = {n.arg for n in (*ast.walk(f.args), *nodes) if type(n) is ast.arg}
            variables = (n for n in nodes if type(n) is ast.Name)
            local |= {n.id for n in variables if type(n.ctx) is ast.Store}
            outer = {name: names[name] for name in names.keys() - local}
            # A launching function's other values reach the guard as arguments.
            used = find_launched(nodes) if is_launcher else {*nodes}
            for node, value in ((n, v) for n in nodes for v in look_up(n, outer)):
                if node in used or hasattr(value, "fn"):
                    parts.add(repr((ast.unparse(node), describe(value))))

    def describe(it):
        if isinstance(it, plain):
            return repr(it)
        if isinstance(it, (tuple, list)):
            return getattr(it, "_fields", ()), [*map(describe, it)]
        if isinstance(it, (set, frozenset)):
            return sorted(repr(describe(item)) for item in it)
        if hasattr(type(it), "all_kwargs"):  # a triton.Config
            return describe([it.all_kwargs(), it.pre_hook])
        if hasattr(type(it), "items"):
            return describe([*it.items()])
        is_named = inspect.ismodule(it) or inspect.isclass(it) or inspect.isroutine(it)
        if is_named and not is_ours(it):
            return it.__name__, package(it) == "torch" and str(torch.__version__)
        if inspect.ismodule(it):
            return "module"
        if inspect.isclass(it) or inspect.isfunction(it):
            if it not in seen:
                seen.add(it)
                parts.add(repr((it.__name__, describe(list_parts(it)))))
            return it.__name__
        found = {name: getattr(it, name) for name in fields if hasattr(it, name)}
        is_data = not is_named and "fn" not in found and is_ours(it)
        return describe(getattr(it, "__dict__", found) if is_data else found)

    def list_parts(it):  # of a class or a function
        if inspect.isclass(it):
            own = (getattr(f, "fn", f) for f in vars(it).values())
            own = (f for f in own if inspect.isfunction(f) and is_ours(f))
            own = [f for f in own if not f.__code__.co_filename.startswith("<")]
            return [own, getattr(it, "_fields", ()), getattr(it, "hash_attrs", ())]
        cells = zip(it.__code__.co_freevars, it.__closure__ or (), strict=True)
        follow(it.__code__, it.__globals__ | {k: c.cell_contents for k, c in cells})
        return [it.__defaults__, it.__kwdefaults__]

    try:
        if scope is None:
            parts.add(repr(describe(subject)))
        else:
            follow(subject, scope, is_launcher=True)
    except Exception:  # noqa: BLE001 - whatever cannot be read, no edit applies
        return "unknown"
    total = 0
    for part in parts:  # with XOR, kernelopt can add an edit's parts on any machine
        total ^= int(hashlib.sha256(part.encode()).hexdigest()[:16], 16)
    return f"{total:016x}"


def _kernelopt_overlap(tensors) -> tuple:
    """Return the positions of each two tensors that overlap, and the bytes between."""
    spans, pairs = [], []
    for second, tensor in enumerate(tensors):
        start, size = tensor.data_ptr(), tensor.nbytes
        if not tensor.is_contiguous():
            steps = zip(tensor.shape, tensor.stride(), strict=True)
            size = (1 + sum((n - 1) * step for n, step in steps)) * tensor.itemsize
        for first, low, high in spans:
            if low < start + size and start < high:
                pairs.append((first, second, start - low))
        spans.append((second, start, start + size))
    return tuple(pairs)


def _kernelopt_report(place, miss):
    """Under KERNELOPT_REPORT=1, say once that an edit ran, or why it did not."""
    if (place, miss) not in _kernelopt_cache:
        import os
        import sys

        said = f"did not run: {miss}" if miss else "ran"
        _kernelopt_cache[place, miss] = said
        if os.environ.get("KERNELOPT_REPORT") == "1":
            sys.stderr.write(f"kernelopt: {__name__}:{place}: the edit {said}\n")
    return not miss


def _kernelopt_size(tensor, axis=None):
    """Return a tensor's size along an axis or in all, or 0 if it has no such size."""
    if not isinstance(tensor, torch.Tensor) or (axis or 0) >= tensor.ndim:
        return 0
    return tensor.numel() if axis is None else tensor.shape[axis]


def _kernelopt_matches(value, verified, tensors):
    """Compare one argument with what was verified, and collect its tensors."""
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        strides = () if value.is_contiguous() else (value.stride(),)
        form = (value.dtype, *value.shape, *strides)
        if type(verified) is list:  # any shape of that size
            form = [value.dtype, value.numel(), *strides]
        return type(value) in (torch.Tensor, torch.nn.Parameter) and form == verified
    if isinstance(verified, str):
        if not hasattr(value, "fn"):
            return str(value) == verified
        if value.fn not in _kernelopt_cache:  # a jit function
            _kernelopt_cache[value.fn] = _kernelopt_fingerprint(value)
        return _kernelopt_cache[value.fn] == verified
    if isinstance(value, (tuple, list)) and isinstance(verified, (tuple, list)):
        each = map(_kernelopt_matches, value, verified, [tensors] * len(value))
        return len(value) == len(verified) and all(each)
    return value == verified


def _kernelopt_is_tuned_for(
    *pairs, overlap=(), jit_functions=(), gpu, triton_version, fingerprint
):
    """Tell whether kernelopt verified this launch, of this code and on this GPU.

    Each pair is an argument and what it must be. Only kernelopt reads `jit_functions`.
    """
    if torch.compiler.is_compiling():
        return False
    import inspect

    import triton

    caller, tensors, miss = inspect.currentframe().f_back, [], ""
    for at, (value, verified) in enumerate(pairs, 1):  # usual cases make no call
        if (kind := type(value)) is int:
            same = value in verified if type(verified) is range else value == verified
        elif kind is torch.Tensor and value.is_contiguous():
            tensors.append(value)
            if type(verified) is list:
                same = [value.dtype, value.numel()] == verified
            else:
                same = (value.dtype, *value.shape) == verified
        elif kind is tuple and {*map(type, value)} == {int}:
            same = value == verified
        elif not (same := kind is verified is float):
            same = _kernelopt_matches(value, verified, tensors)
        if not same:
            miss = f"pair {at} of its guard does not match"
            break
    else:
        code = caller.f_code  # hashing it would be slow, so the cache holds on to it
        key = id(code), tensors[0].get_device() if tensors else None
        if (known := _kernelopt_cache.get(key)) is None:
            here = torch.cuda.get_device_name() if torch.cuda.is_initialized() else None
            known = here, _kernelopt_fingerprint(code, caller.f_globals), code
            _kernelopt_cache[key] = known
        if known[0] != gpu or triton.__version__ != triton_version:
            miss = "it is for another GPU or Triton"
        elif not fingerprint.startswith(known[1]):
            miss = "its code has changed"
        elif _kernelopt_overlap(tensors) != overlap:
            miss = "its tensors share memory in another way"
    return _kernelopt_report(caller.f_lineno, miss)


def _kernelopt_describe(value, tensors) -> str:
    """Spell a call's arguments, but for their floats, and collect its tensors."""
    if type(value) in (torch.Tensor, torch.nn.Parameter):
        tensors.append(value)
        layout = f"{str(value.dtype)[6:]}{list(value.shape)}{list(value.stride())}"
        return layout + ("+unaligned" if value.data_ptr() % 16 else "")
    if isinstance(value, (tuple, list)):
        return f"({', '.join(_kernelopt_describe(item, tensors) for item in value)})"
    if value is None or isinstance(value, (int, str, torch.dtype)):
        return repr(value)
    return "float" if isinstance(value, float) else "?"


def _kernelopt_pin(
    *, arguments, rows=(), overlap=(), gpu, version, triton_version, fingerprint, config
):
    """Give a Helion kernel `config` where it was verified. Other calls go as before."""
    import functools
    import importlib.metadata
    import re

    import helion
    import triton

    def spell(n):
        size = re.compile(r"rows(?: \* (\d+))?")
        return size.sub(lambda found: str(n * int(found[1] or 1)), arguments)

    def decorate(kernel):
        place = kernel.name + arguments
        helions = {it.version for it in importlib.metadata.distributions(name="helion")}
        here = helions, triton.__version__, kernel.settings.backend
        if here != ({version}, triton_version, "triton"):
            _kernelopt_report(place, "it is for another Helion or Triton")
            return kernel
        same = {"key": kernel._key_fn, "settings": kernel.settings}
        pinned = helion.kernel(kernel.fn, config=config, **same)
        bind, cache_key = kernel.bind, helion.Kernel._fast_dispatch_key
        is_compiling = torch.compiler.is_compiling
        tensor_types = torch.Tensor, torch.nn.Parameter

        @functools.cache  # at the first call, since its helpers may be defined below it
        def is_unchanged():
            return fingerprint.startswith(_kernelopt_fingerprint(kernel))

        def find_miss(args):
            tensors = []
            given = _kernelopt_describe(kernel.normalize_args(*args), tensors)
            counts = (n for n in map(int, re.findall(r"\d+", given)) if n in rows)
            is_alike = given in (map(spell, counts) if rows else [arguments])
            if not is_alike or _kernelopt_overlap(tensors) != overlap:
                return "the call has other arguments"
            name = torch.cuda.get_device_name
            if {name(t.device) if t.is_cuda else None for t in tensors} != {gpu}:
                return "it is for another GPU"
            return "" if is_unchanged() else "its code has changed"

        def choose(args):
            if is_compiling() or torch._guards.TracingContext.try_get():
                return bind(args)  # torch.compile makes other code of it
            applies = _kernelopt_report(place, find_miss(args))
            return pinned.bind(args) if applies else bind(args)

        def key_with_addresses(args):  # Helion's own sees no alignment and no overlap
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
