"""A convolution whose windows tile its input becomes a matmul, and no other does."""

import pytest
import torch
import torch.nn.functional as F

from tests.runtime.graph.rewriting import Rewritten
from tests.runtime.graph.subprocesses import read_results

IMAGES, FILTERS = (2, 3, 8, 12), (5, 3, 2, 3)


def draw(*shapes, **options):
    torch.manual_seed(0)
    return [torch.randn(shape, **options) for shape in shapes]


def count_convolutions(rewritten):
    return sum("conv" in str(node.target) for graph in rewritten.graphs for node in graph.nodes)


@pytest.mark.parametrize(
    ("convolve", "shapes"),
    [
        (lambda x, w, b: F.conv2d(x, w, b, (2, 3)), [IMAGES, FILTERS, (5,)]),
        (lambda x, w: F.conv2d(x.movedim(-1, 1), w, stride=2), [(2, 6, 4, 8), (5, 8, 2, 2)]),
        (lambda x, w: F.conv1d(x, weight=w, stride=[4], padding="valid"), [(2, 2, 8), (3, 2, 4)]),
        (lambda x, w: F.conv3d(x, w, None, (1, 2, 2)), [(1, 3, 2, 4, 2), (4, 3, 1, 2, 2)]),
    ],
)
def test_patches_give_the_convolutions_result_and_gradients(convolve, shapes):
    inputs, rewritten = draw(*shapes, requires_grad=True), Rewritten(convolve)
    found, expected = (
        (y, y.stride()[1], torch.autograd.grad(y.square().sum(), inputs))
        for y in (rewritten(*inputs), convolve(*inputs))
    )
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert count_convolutions(rewritten) == 0


@pytest.mark.parametrize(
    ("options", "images"),
    [
        ({"stride": 2}, IMAGES),
        ({"padding": (2, 0)}, IMAGES),
        ({"dilation": 2}, IMAGES),
        ({"groups": 5}, (2, 15, 8, 12)),
        ({}, (2, 3, 9, 12)),
        ({}, IMAGES[1:]),
    ],
)
def test_any_other_convolution_stays(options, images):
    rewritten = Rewritten(lambda x, w: F.conv2d(x, w, **{"stride": (2, 3), **options}))
    rewritten(*draw(images, FILTERS))
    assert count_convolutions(rewritten) == 1


def test_one_graph_serves_every_batch_under_autocast():
    layer = torch.nn.Conv2d(3, 5, (2, 3), (2, 3))
    rewritten = Rewritten(lambda x: layer(x))
    for images in draw(IMAGES, (7, *IMAGES[1:])):
        torch._dynamo.mark_dynamic(images, 0)
        with torch.autocast("cpu", torch.bfloat16):
            torch.testing.assert_close(rewritten(images), layer(images), rtol=0.02, atol=0.02)
    assert (len(rewritten.graphs), count_convolutions(rewritten)) == (1, 0)


@pytest.mark.slow
def test_a_residual_stream_is_stored_where_it_was_so_no_more_activations_are_held():
    as_written, rewritten = read_results("tests.runtime.graph.residual_stream", "cpu")
    assert len(as_written) == 6 and rewritten == as_written
