"""Operators that choose the best elements or boxes."""

from tilework.api.dispatch import call, call_many
from tilework.api.promotion import floating, real
from tilework.api.quantization import channel_axis
from tilework.api.tensors import Tensor, TensorLike
from tilework.api.tracing import Term
from tilework.core.types import FLOAT32, INT64, typed_scalar
from tilework.graph import build as g
from tilework.graph.build import sorting
from tilework.graph.build.boxes import non_max_suppression, without_filling


def top_k(x: TensorLike, k: int, *, axis: int = -1) -> tuple[Tensor, Tensor]:
    """The `k` largest values along `axis` and their int64 indices, best first.

    NaN wins, and the first of equals comes first.
    """
    values, indices = call_many("top_k", _top_k, {"x": x}, {"k": k, "axis": axis})
    return values, indices


def nms(
    boxes: TensorLike,
    scores: TensorLike,
    *,
    iou: float,
    score: float,
    limit: int,
    classes: TensorLike | None = None,
) -> Tensor:
    """Non-maximum suppression: the int64 indices of at most `limit` boxes, best first.

    `boxes` is `[n, 4]`, two opposite corners each. A box must score above `score`, and is dropped
    if its intersection over union with a better box that was kept is above `iou`. With `classes`,
    only boxes of one class compete.
    """
    operands = {
        "boxes": boxes,
        "scores": scores,
        "iou": typed_scalar(iou, FLOAT32, "iou"),
        "score": typed_scalar(score, FLOAT32, "score"),
    }
    if classes is not None:
        operands["classes"] = classes
    return call("nms", _nms, operands, limit=limit)


def _top_k(x: Term, *, k: int, axis: int) -> list[Term]:
    if channel_axis(x) == g.axis_index(axis, x.value.ndim):
        x = Term(real(x))
    values, indices = sorting.top_k(x.value, k, axis)
    return [Term(values, x.quant), Term(g.convert(indices, INT64))]


def _nms(
    boxes: Term, scores: Term, iou: Term, score: Term, classes: Term | None = None, *, limit: int
) -> g.Value:
    labels = None if classes is None else classes.value
    corners, confidence = floating(boxes), floating(scores)
    kept = non_max_suppression(corners, confidence, iou.value, score.value, limit, labels)
    return g.convert(without_filling(kept), INT64)
