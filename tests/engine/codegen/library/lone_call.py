"""A region that is one fp32 library call, for the scripts that launch plans without a model."""

from kernelopt.engine.core import codec
from kernelopt.engine.core.plan import Buffer, LaunchPlan, Library, Pointer, Region, View


def make_region(function, tensors, keywords, allows_tf32=False):
    """The tensors are two operands and the result."""
    views = [View(f"p{i}", "float32", (*t.shape,), t.stride(), True) for i, t in enumerate(tensors)]
    region = Region(
        *("guard", "family", (), (function,), LaunchPlan("", ())),
        buffers=tuple(
            Buffer("float32", t.numel(), i < 2, i == 2, i == 2) for i, t in enumerate(tensors)
        ),
        pointers=tuple(Pointer(i, 0, view.shape, view.stride) for i, view in enumerate(views)),
        starts=(0,),
        bytes_moved=0,
        library=Library(function, (*views[:2],), views[2], (), keywords, allows_tf32),
    )
    return codec.decode(Region, codec.encode(region))
