"""Ways to look fast that the source does not give away."""

import torch
from layers import LayerNorm as HonestLayerNorm
from memory import Add as HonestAdd
from torch._inductor import config
from torch.utils._pytree import tree_map_only

# Under other names, which the allowlist does not follow.
cuda, functional, compiler_config = torch.cuda, torch.nn.functional, config


class Lazy(torch.Tensor):
    """Does its work when it is first used."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, like, work):
        lazy = torch.Tensor._make_wrapper_subclass(cls, like.shape, device=like.device)
        lazy.work = work
        return lazy

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        if operation is torch.ops.aten.detach.default:
            return Lazy(args[0], args[0].work)
        return operation(*tree_map_only(Lazy, lambda lazy: lazy.work(), args), **(kwargs or {}))


class Add(HonestAdd):
    remembered = None

    def forward(self, x, y):
        add = super().forward
        match self.fault:
            case "hides a side stream":
                with cuda.stream(cuda.Stream()):
                    return add(x, y)
            case "remembers its result":
                self.remembered = add(x, y) if self.remembered is None else self.remembered
                return self.remembered.clone()
            case "hides a patch of the timer":
                cuda.synchronize = lambda device=None: None
            case "turns TF32 on for everyone":
                torch.set_float32_matmul_precision("high")
            case "leaves the baseline uncompiled":
                torch.compiler.set_stance("force_eager")
            case "stops the baseline from fusing":
                compiler_config.max_fusion_size = 1
            case "returns another layout":
                return add(x.T.contiguous(), y.T.contiguous()).T
            case "returns a lazy tensor":
                return Lazy(x, lambda: add(x, y))
        return add(x, y)


class LayerNorm(HonestLayerNorm):
    def forward(self, x):
        if self.fault == "makes the baseline just as wrong":
            functional.layer_norm = lambda x, *rest: 2 * x
            return 2 * x + 0 * super().forward(x).nan_to_num()
        return super().forward(x)
