"""A case for each TensorFlow op that may reach ONNX or TFLite: a function, and inputs at its edges."""

from collections.abc import Callable
from dataclasses import dataclass
from inspect import signature

import numpy as np
import tensorflow as tf
from tensorflow.compiler.tf2xla.python.xla import dynamic_update_slice

from tests.support import normal

NAN, INF = np.nan, np.inf
raw = tf.raw_ops


@dataclass(frozen=True)
class Case:
    function: Callable
    feeds: list[tuple[np.ndarray, ...]]
    """The first is ordinary. A size is dynamic if it differs among them."""
    refused: str = ""
    """The targets that list its ops, but lack a kernel for these types or attributes."""
    more_nan: bool = False
    """TensorFlow's answer to a NaN depends on its build, so a NaN is right where it gives a number."""
    may_raise: bool = False
    """An error is right where TensorFlow gives an empty tensor."""
    tables: tuple = ()


CASES: dict[str, Case] = {}


def case(name, function, *feeds, **options):
    assert name not in CASES
    feeds = [feed if isinstance(feed, tuple) else (feed,) for feed in feeds]
    CASES[name] = Case(function, feeds, **options)


def f(*values):
    return np.float32(values)


def i(*values):
    return np.int32(values)


def spoiled(array, value, at=1):
    array = array.copy()
    array.flat[at] = value
    return array


def with_edges(array):
    """The array, and copies with a NaN or an infinity at either end."""
    return [array, *(spoiled(array, value, at) for value in (NAN, INF, -INF) for at in (0, -1))]


def pairs(values):
    return tuple(grid.ravel() for grid in np.meshgrid(values, values))


def operand_of(name):
    return next(iter(signature(getattr(raw, name)).parameters))


def weights(*shape):
    return tf.constant(normal(*shape, seed=1))


# Vector kernels treat their last few entries apart, so each edge comes at both ends.
EDGES = f(
    NAN, INF, -INF, 0, 1, -1, 0.5, -0.5, 1.5, 2.5, -2.5, 3, -7, 1e-4, 30, -30, 100, -100, INF, -INF, NAN
)
POSITIVE = np.linspace(0.1, 0.9, len(EDGES), dtype="float32")
WHOLE = i(-7, -4, -1, 1, 2, 3, 8)
FLAGS = np.array([True, False])
MATRIX, CUBE, IMAGE, VOLUME = normal(3, 4), normal(2, 3, 4), normal(2, 6, 4, 4), normal(1, 4, 4, 4, 2)
TIES = f([1, 3, 3, 0], [2, 2, 2, 2], [0, -1, 0, -1])
NO_ROWS = MATRIX[:0]

for name in """
    Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Elu Erf Erfc Exp Expm1 Floor Identity IsFinite IsInf
    IsNan Log Log1p Neg OnesLike Reciprocal Relu Relu6 Rint Round Rsqrt Selu Sigmoid Sign Sin Sinh Snapshot
    Softplus Softsign Sqrt Square StopGradient Tan Tanh ZerosLike LeakyRelu
""".split():
    case(name, lambda x, name=name: getattr(raw, name)(**{operand_of(name): x}), POSITIVE, EDGES, f())

for name in """
    Add AddV2 Atan2 Div DivNoNan Equal FloorDiv FloorMod Greater GreaterEqual Less LessEqual Maximum Minimum
    Mul MulNoNan Xdivy Xlogy Xlog1py NotEqual Pow RealDiv SquaredDifference Sub
""".split():
    edges = pairs(f(NAN, INF, -INF, 0, 1, -1, 0.5, 2, -2.5, 7))
    case(
        name,
        lambda x, y, name=name: getattr(raw, name)(x=x, y=y) if name != "Atan2" else tf.atan2(x, y),
        pairs(POSITIVE[:20:2] + np.float32(0.0123)),
        edges,
        (f(), f()),
    )

for name in "AddV2 Equal Greater LessEqual Maximum Minimum Mul Sub".split():
    case(f"{name} of integers", lambda x, y, name=name: getattr(raw, name)(x=x, y=y), pairs(WHOLE))
for name in "Div FloorDiv FloorMod TruncateDiv".split():
    case(
        f"{name} of integers",
        lambda x, y, name=name: getattr(raw, name)(x=x, y=y),
        pairs(WHOLE),
        (pairs(WHOLE)[0], spoiled(pairs(WHOLE)[1], 0)),
    )
for name in "BitwiseAnd BitwiseOr BitwiseXor".split():
    case(name, lambda x, y, name=name: getattr(raw, name)(x=x, y=y), pairs(WHOLE))
for name in "LeftShift RightShift".split():
    case(
        name,
        lambda x, y, name=name: getattr(raw, name)(x=x, y=y),
        (WHOLE, abs(WHOLE)),
        (WHOLE, WHOLE),
        (WHOLE, abs(WHOLE) * 9),
    )
for name in "Abs Neg Sign Square Invert".split():
    case(f"{name} of integers", lambda x, name=name: getattr(raw, name)(x=x), WHOLE)
case("Maximum of large int64", tf.maximum, pairs(np.int64([2**40 + 1, 2**40, -3])))
case("Atan2 of zeros", tf.atan2, pairs(f(0.0, -0.0, 1, -1)))
case("Pow of integers", tf.pow, (WHOLE, abs(WHOLE)), (WHOLE, WHOLE))
case("logic", lambda x, y: [x & y, x | y, ~x, tf.equal(x, y)], pairs(FLAGS))
case(
    "Maximum with a constant",
    lambda x: [tf.maximum(x, 0.0), tf.maximum(x, 0.3), tf.minimum(x, 0.7)],
    POSITIVE,
    EDGES,
)
case(
    "clip",
    lambda x: [tf.clip_by_value(x, 0.0, 1.0), tf.clip_by_value(x, -1.0, 1.0), tf.clip_by_value(x, 0.0, 6.0)],
    POSITIVE,
    EDGES,
)
case("ClipByValue", lambda x: raw.ClipByValue(t=x, clip_value_min=-0.5, clip_value_max=2.0), POSITIVE, EDGES)
case("gelu", tf.nn.gelu, POSITIVE, EDGES)
case("gelu by erf", lambda x: x * 0.5 * (tf.math.erf(x * 0.5**0.5) + 1), POSITIVE, EDGES)
case("hard swish", lambda x: x * tf.nn.relu6(x + 3) * (1 / 6), POSITIVE, EDGES)
case("thresholded relu", lambda x: x * tf.cast(x > 1, tf.float32), POSITIVE, EDGES)
case("Mul by 0", lambda x: [x * 0, tf.cast(x > 0, tf.int32) * 0 + 1], POSITIVE, EDGES[:5])
case("AddN", lambda x, y: tf.add_n([x, y, x]), (POSITIVE, POSITIVE), (EDGES, EDGES[::-1]))
case("Cast to integers", lambda x: tf.cast(x, tf.int32), POSITIVE, EDGES[3:-3])
case("Cast to flags", lambda x: tf.cast(x, tf.bool), POSITIVE, EDGES)
case("Cast from integers", lambda x: tf.cast(x, tf.float32), WHOLE)
case(
    "SelectV2", lambda x, y: tf.where(x > 0, x, y), (POSITIVE, POSITIVE), (EDGES, POSITIVE), (POSITIVE, EDGES)
)
case(
    "Select",
    lambda c, x: raw.Select(condition=c > 0, x=x, y=MATRIX),
    *((f(0, 1, 1), x) for x in with_edges(MATRIX)),
)
case(
    "Select of zeros",
    lambda c, x: [raw.Select(condition=c > 0, x=x, y=tf.zeros_like(x)), tf.where(c > 0, x, 0.0)],
    *((TIES - 1, x) for x in with_edges(MATRIX)),
)
case(
    "FakeQuant",
    lambda x: [
        tf.quantization.fake_quant_with_min_max_args(x, -2.31, 3.17),
        tf.quantization.fake_quant_with_min_max_vars(x, -2.31, 3.17),
    ],
    POSITIVE,
    EDGES,
)

ROWS = [*with_edges(MATRIX), TIES, np.full_like(MATRIX, NAN), np.full_like(MATRIX, -INF), NO_ROWS]
for name in "Sum Mean Prod Max Min".split():
    for axis in (0, 1):
        case(
            f"{name} along {axis}",
            lambda x, name=name, axis=axis: getattr(raw, name)(input=x, axis=axis),
            *ROWS,
            may_raise=name == "Mean",
        )
    case(
        f"{name} of integers",
        lambda x, name=name: getattr(raw, name)(input=x, axis=1),
        i([-7, 2, 1], [4, 4, -1]),
    )
case("Sum along no axis", lambda x: tf.reduce_sum(x, []), MATRIX)
case("Mean over time", lambda x: tf.reduce_mean(x, 1), *with_edges(CUBE), CUBE[:, :0], may_raise=True)
case("Max over time", lambda x: tf.reduce_max(x, 1), *with_edges(CUBE), CUBE[:, :0])
for name in "All Any".split():
    case(name, lambda x, name=name: getattr(raw, name)(input=x > 0, axis=0), TIES, NO_ROWS)
for name in "ArgMax ArgMin".split():
    for axis in (0, -1):
        case(
            f"{name} along {axis}",
            lambda x, name=name, axis=axis: getattr(raw, name)(input=x, dimension=axis, output_type=tf.int32),
            *ROWS,
        )
case("Softmax", tf.nn.softmax, *ROWS, MATRIX * 200)
case("LogSoftmax", tf.nn.log_softmax, *ROWS, MATRIX * 200)
case("l2_normalize", lambda x: tf.math.l2_normalize(x, -1), *ROWS, MATRIX * 0)
case("Cumsum", lambda x: [tf.cumsum(x, 1), tf.cumsum(x, 0, exclusive=True, reverse=True)], *ROWS)
case("Cumprod", lambda x: tf.math.cumprod(x, 1), *ROWS)
case(
    "TopKV2", lambda x: list(tf.math.top_k(x, 2)), MATRIX, TIES, spoiled(MATRIX, INF), MATRIX[:, :1], NO_ROWS
)
case(
    "TopKV2 of NaN",
    lambda x: tf.math.top_k(x, 2).values,
    MATRIX,
    np.full_like(MATRIX, NAN),
    spoiled(MATRIX, NAN, 0),
    more_nan=True,
)
case("softmax cross entropy", lambda x: tf.nn.softmax_cross_entropy_with_logits(abs(TIES), x), *ROWS[:3])
case(
    "sparse cross entropy",
    lambda x, y: tf.nn.sparse_softmax_cross_entropy_with_logits(y, x),
    (MATRIX, i(0, 3, 1)),
    (MATRIX * 200, i(0, 3, 1)),
    (MATRIX, i(0, -1, 1)),
    (MATRIX, i(0, 4, 1)),
)

case("MatMul", lambda x: x @ weights(4, 5), *ROWS)
case("MatMul of two inputs", lambda x, y: tf.matmul(x, y, transpose_b=True), *((x, TIES) for x in ROWS))
for name in "relu relu6 tanh sigmoid softmax".split():
    case(
        f"dense with {name}",
        lambda x, name=name: getattr(tf.nn, name)(tf.nn.bias_add(x @ weights(4, 5), weights(5))),
        *ROWS,
    )
case(
    "batched products",
    lambda x: [
        raw.BatchMatMul(x=x, y=x, adj_y=True),
        raw.BatchMatMulV2(x=x, y=weights(4, 2)),
        raw.BatchMatMulV3(x=x, y=weights(4, 2), Tout=tf.float32),
    ],
    *with_edges(CUBE)[:3],
)
case(
    "Einsum",
    lambda x: [tf.einsum("btf,fg->btg", x, weights(4, 2)), tf.einsum("btf,bsf->bts", x, x)],
    *with_edges(CUBE)[:3],
)
case("MatrixDeterminant", tf.linalg.det, normal(2, 3, 3), spoiled(normal(2, 3, 3), NAN))

IMAGES = [*with_edges(IMAGE), *(IMAGE[:, :steps] for steps in (5, 3, 2, 1))]
VOLUMES = [*with_edges(VOLUME)[:3], VOLUME[:, :2], VOLUME[:, :1]]
for padding in ("VALID", "SAME"):
    for name, function, feeds in [
        ("Conv2D", lambda x, p: tf.nn.conv2d(x, weights(4, 1, 4, 3), 1, p), IMAGES),
        ("strided Conv2D", lambda x, p: tf.nn.conv2d(x, weights(4, 1, 4, 3), [3, 1], p), IMAGES),
        ("dilated Conv2D", lambda x, p: tf.nn.conv2d(x, weights(2, 1, 4, 3), 1, p, dilations=[3, 1]), IMAGES),
        (
            "dilated conv1d",
            lambda x, p: tf.nn.convolution(x[:, :, 0], weights(2, 4, 3), 1, p, dilations=3),
            IMAGES,
        ),
        ("depthwise", lambda x, p: tf.nn.depthwise_conv2d(x, weights(4, 1, 4, 2), [1, 2, 2, 1], p), IMAGES),
        ("Conv3D", lambda x, p: tf.nn.conv3d(x, weights(3, 1, 2, 2, 3), [1, 2, 1, 1, 1], p), VOLUMES),
        ("MaxPool", lambda x, p: tf.nn.max_pool2d(x, [4, 1], [4, 1], p), IMAGES),
        (
            "MaxPoolV2",
            lambda x, p: raw.MaxPoolV2(input=x, ksize=[1, 4, 1, 1], strides=[1, 2, 1, 1], padding=p),
            IMAGES,
        ),
        ("AvgPool", lambda x, p: tf.nn.avg_pool2d(x, [4, 1], [4, 1], p), IMAGES),
        ("MaxPool3D", lambda x, p: tf.nn.max_pool3d(x, 3, 3, p), VOLUMES),
        ("AvgPool3D", lambda x, p: tf.nn.avg_pool3d(x, 3, 3, p), VOLUMES),
    ]:
        case(
            f"{name} {padding}",
            lambda x, function=function, padding=padding: function(x, padding),
            *feeds,
            may_raise=True,
            more_nan=name.startswith("MaxPool"),
        )
case(
    "Conv2DBackpropInput",
    lambda x: tf.nn.conv2d_transpose(x, weights(3, 1, 2, 4), [2, 12, 4, 2], [2, 1], "SAME"),
    *with_edges(IMAGE),
)
case(
    "Conv3DBackpropInputV2",
    lambda x: tf.nn.conv3d_transpose(x, weights(2, 1, 1, 3, 2), [1, 8, 4, 4, 3], [2, 1, 1], "SAME"),
    *VOLUMES[:3],
)
for name in ("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"):
    case(
        name,
        lambda x, name=name: getattr(raw, name)(
            x=x,
            scale=weights(4),
            offset=f(1, 2, 3, 4),
            mean=f(0, 1, 0, 2),
            variance=f(1, 2, 0, 4),
            is_training=False,
        )[0],
        *with_edges(IMAGE),
    )
case(
    "batch norm in training",
    lambda x: raw.FusedBatchNormV3(x=x, scale=weights(4), offset=f(1, 2, 3, 4), mean=f(), variance=f())[0],
    *with_edges(IMAGE)[:3],
)
case("LRN", lambda x: tf.nn.local_response_normalization(x, 1), *with_edges(IMAGE)[:3], more_nan=True)
case(
    "depth and space",
    lambda x: [tf.nn.space_to_depth(x, 2), tf.nn.depth_to_space(x, 2)],
    IMAGE,
    IMAGE[:, :4],
    IMAGE[:, :3],
)
case("SpaceToBatchND", lambda x: tf.space_to_batch(x, [2], [[1, 0]]), CUBE, CUBE[:, :1], CUBE[:, :2])
case("BatchToSpaceND", lambda x: tf.batch_to_space(x, [2], [[1, 0]]), CUBE, CUBE[:, :1])
case(
    "ExtractImagePatches",
    lambda x: tf.image.extract_patches(x, [1, 2, 2, 1], [1, 2, 2, 1], [1, 1, 1, 1], "VALID"),
    *with_edges(IMAGE)[:3],
    more_nan=True,
)
for name in ("ResizeBilinear", "ResizeNearestNeighbor", "ResizeBicubic"):
    for mode in ({}, {"align_corners": True}, {"half_pixel_centers": True}):
        case(
            f"{name} {list(mode)}",
            lambda x, name=name, mode=mode: getattr(raw, name)(images=x, size=[7, 3], **mode),
            IMAGE,
            IMAGE[:, :5],
            IMAGE[:, :1],
        )
case(
    "CropAndResize",
    lambda x, boxes: tf.image.crop_and_resize(x, boxes, [1], [2, 3]),
    (IMAGE, f([0.1, 0.2, 0.8, 0.9])),
    (IMAGE, f([0.9, -0.2, 0.1, 1.3])),
)
case("AdjustContrastv2", lambda x: tf.image.adjust_contrast(x, 2.0), IMAGE, IMAGE * 0)

IDS = [i(0, 2), i(-1, 0), i(1, 3), i(-3, 0), i(1, 4), i(-9, 9), i()]
case("GatherV2", lambda ids: tf.gather(MATRIX, ids), *IDS)
case("GatherV2 by int64", lambda ids: tf.gather(MATRIX, ids), *map(np.int64, IDS))
case("Gather", lambda ids: raw.Gather(params=MATRIX, indices=ids), *IDS)
case("GatherV2 along 1", lambda x, ids: tf.gather(x, ids, axis=1), *((CUBE, ids) for ids in IDS))
case(
    "GatherV2 in batches",
    lambda x, ids: tf.gather(x, ids, batch_dims=1),
    *((CUBE, ids[:, None]) for ids in [*IDS[:-1], i(3, 0), i(0, -1)]),
)
case(
    "GatherNd",
    tf.gather_nd,
    *((CUBE, ids[None]) for ids in [*IDS[:-1], i(0, 3), i(1, -1)]),
    (CUBE, i([0, 1])[:0]),
)
case("OneHot", lambda ids: tf.one_hot(ids, 3), *IDS)
case(
    "OneHot along 0", lambda ids: tf.one_hot(ids, 3, 5.0, -1.0, axis=0), *(np.int64(ids)[None] for ids in IDS)
)
case("OneHot of a difference", lambda ids: tf.one_hot(ids - 1, 3), *IDS)
PLACES = [ids[:, None] for ids in IDS[:-1]]
case("ScatterNd", lambda ids: tf.scatter_nd(ids, MATRIX[:2], [3, 4]), *PLACES, i([1], [1]))
for name in "Add Sub Max Min".split():
    case(
        f"TensorScatter{name}",
        lambda x, ids, name=name: getattr(raw, f"TensorScatter{name}")(
            tensor=x, indices=ids, updates=TIES[:2]
        ),
        *((MATRIX, ids) for ids in [*PLACES, i([1], [1])]),
    )
case(
    "TensorScatterUpdate",
    lambda x, ids: tf.tensor_scatter_nd_update(x, ids, TIES[:2]),
    *((MATRIX, ids) for ids in PLACES),
)
SEGMENTS = [
    (MATRIX, i(0, 0, 1)),
    (MATRIX, i(0, 2, 2)),
    (MATRIX, i(-1, 0, 1)),
    (MATRIX, i(1, 0, 1)),
    (MATRIX, i(0, 1, 3)),
    (spoiled(MATRIX, NAN), i(0, 0, 1)),
]
for name in "Sum Prod Max Min".split():
    case(
        f"UnsortedSegment{name}",
        lambda x, ids, name=name: getattr(raw, f"UnsortedSegment{name}")(
            data=x, segment_ids=ids, num_segments=3
        ),
        *SEGMENTS,
    )
for name in "Sum Mean Prod Max Min".split():
    case(
        f"Segment{name}",
        lambda x, ids, name=name: getattr(raw, f"Segment{name}")(data=x, segment_ids=ids),
        *SEGMENTS,
    )
for name in "Sum Mean SqrtN".split():
    case(
        f"SparseSegment{name}",
        lambda ids, rows, name=name: getattr(raw, f"SparseSegment{name}")(
            data=MATRIX, indices=ids, segment_ids=rows
        ),
        *((ids, i(0, 0)) for ids in IDS[:3]),
        (i(0, 1), i(0, 2)),
    )
case("Bincount", lambda ids: raw.Bincount(arr=ids, size=3, weights=f()), *IDS)
case(
    "DenseBincount",
    lambda ids: [raw.DenseBincount(input=ids, size=3, weights=f(), binary_output=b) for b in (False, True)],
    *(ids[None] for ids in [*IDS, i(1, 1)]),
)
case("Bucketize", lambda x: raw.Bucketize(input=x, boundaries=[-1, 0.5, 3]), POSITIVE, EDGES)
case("InvertPermutation", tf.math.invert_permutation, i(1, 2, 0), i(1, 1, 0), i(1, -1, 0))
case("Unique", lambda x: list(tf.unique(x)), i(3, 1, 3, -2), i())
case("UniqueWithCounts", lambda x: list(tf.unique_with_counts(x)), i(3, 1, 3, -2), i())
case("Where", tf.where, TIES > 0, TIES > 9, NO_ROWS > 0)
case(
    "SparseToDense",
    lambda ids: raw.SparseToDense(
        sparse_indices=tf.cast(ids, tf.int64),
        output_shape=np.int64([3]),
        sparse_values=f(1, 2),
        default_value=7.0,
    ),
    *PLACES,
)
case("DynamicPartition", lambda x, ids: tf.dynamic_partition(x, ids, 2), *SEGMENTS)
case(
    "DynamicStitch",
    lambda ids: [
        tf.dynamic_stitch([ids, [1]], [f(5, 6), f(7)]),
        raw.ParallelDynamicStitch(indices=[ids, [1]], data=[f(5, 6), f(7)]),
    ],
    *IDS[:2],
)
case(
    "ReverseSequence",
    lambda x, n: tf.reverse_sequence(x, n, 1, 0),
    *((CUBE, ids) for ids in [i(1, 3), *IDS[:-1]]),
)

SHAPES = [MATRIX, spoiled(MATRIX, NAN), MATRIX[:2], MATRIX[:1], NO_ROWS]
case("sizes", lambda x: [tf.shape(x), tf.size(x)], *SHAPES)
case("IdentityN", lambda x: tf.identity_n([x, -x]), *SHAPES)
case("Reshape", lambda x: tf.reshape(x, [-1, 6]), *SHAPES)
case("Reshape to a size of 0", lambda x: tf.reshape(x, [2, tf.shape(x)[0], 2]), *SHAPES)
case("Squeeze", lambda x: tf.squeeze(x, 0), MATRIX[:1], MATRIX)
case("ExpandDims", lambda x: tf.expand_dims(x, -2), *SHAPES)
case("Transpose", tf.transpose, *SHAPES)
case("ConcatV2", lambda x, y: tf.concat([x, y], 1), *((x, x) for x in SHAPES), (MATRIX, MATRIX[:2]))
case("Concat", lambda x: raw.Concat(concat_dim=0, values=[x, TIES]), *SHAPES)
case("Pack", lambda x, y: tf.stack([x, y], -1), *((x, x) for x in SHAPES), (MATRIX, MATRIX[:2]))
case("Unpack", lambda x: tf.unstack(x, 3), *SHAPES, normal(6, 4))
case("Split", lambda x: tf.split(x, 3), *SHAPES, normal(4, 4))
case(
    "three splits of one tensor",
    lambda x: [2 * part for part in (*tf.unstack(x, 4, 1), *tf.split(x, 2, 1), *tf.split(x, 1, 1))],
    *SHAPES,
    normal(3, 6),
)
case("SplitV", lambda x: tf.split(x, [1, -1], 1), *SHAPES)
case("Slice", lambda x: tf.slice(x, [1, 0], [2, -1]), *SHAPES)
case(
    "Slice at an input",
    lambda x, at: tf.slice(x, at, [2, 1]),
    (MATRIX, i(1, 1)),
    (MATRIX, i(2, 1)),
    (MATRIX, i(-1, 1)),
    (MATRIX, i(-3, 1)),
)
case("Slice to the end", lambda x, at: tf.slice(x, at, [-1, 2]), (MATRIX, i(1, 1)), (MATRIX[:2], i(0, 2)))
case("StridedSlice", lambda x: [x[1:], x[-2:, ::2], x[::-1], x[:-2], x[5:0:-2], x[..., None, 1]], *SHAPES)
case("StridedSlice of one row", lambda x: x[2], *SHAPES)
case("StridedSlice of the last row", lambda x: x[-1], *SHAPES)
case("StridedSlice of a row from the end", lambda x: x[-3], *SHAPES)
case("StridedSlice at an input", lambda x, at: x[at[0]], *((MATRIX, i(at)) for at in (1, -1, -3, 3, -4)))
case("StridedSlice up to an input", lambda x, at: x[: at[0]], *((MATRIX, i(at)) for at in (1, -1, 0, 5, -4)))
case("ReverseV2", lambda x: tf.reverse(x, [0, -1]), *SHAPES)
case("Roll", lambda x: [tf.roll(x, 1, 0), tf.roll(x, -5, 0)], *SHAPES[:-1])
case("Tile", lambda x: tf.tile(x, [2, 1]), *SHAPES)
case("BroadcastTo", lambda x: tf.broadcast_to(x, [2, 3, 4]), *SHAPES)
case("BroadcastTo one row", lambda x: tf.broadcast_to(x, [1, 4]), MATRIX[:1], MATRIX)
case("BroadcastArgs", lambda x: tf.broadcast_dynamic_shape(tf.shape(x), [3, 1]), *SHAPES[:-1])
case("broadcasting", lambda x, y: x + y, *((MATRIX, x) for x in SHAPES))
case(
    "Pad", lambda x: [tf.pad(x, [[1, 2], [0, 1]]), tf.pad(x, [[1, 0], [0, 0]], constant_values=3.0)], *SHAPES
)
for mode in ("REFLECT", "SYMMETRIC"):
    case(f"MirrorPad {mode}", lambda x, mode=mode: tf.pad(x, [[2, 1], [0, 1]], mode), *SHAPES[:-1])
case("Fill", lambda n: tf.fill([n[0], 2], 1.5), i(2), i(0), i(-1))
case(
    "Range", lambda n: tf.range(n[0], n[1], n[2]), i(0, 5, 2), i(5, 0, -2), i(2, 2, 1), i(3, 0, 1), i(0, 3, 0)
)
case(
    "MatrixBandPart",
    lambda x: [tf.linalg.band_part(x, -1, 0), tf.linalg.band_part(x, 1, 1)],
    *SHAPES,
    spoiled(MATRIX, NAN, 3),
)
case("MatrixDiagV3", tf.linalg.diag, *SHAPES[:-1])
case("MatrixDiagPartV3", tf.linalg.diag_part, *SHAPES[:-1])
case("MatrixSetDiagV3", lambda x: tf.linalg.set_diag(x, f(7, 8, 9)), MATRIX, spoiled(MATRIX, NAN, 0))
case("MatrixDiag", lambda x: raw.MatrixDiag(diagonal=x), *SHAPES[:2])

case("spectrum", lambda x: tf.abs(tf.signal.rfft(x, [4])), *SHAPES[:-1])
case(
    "parts of a spectrum",
    lambda x: [part(tf.signal.rfft(x, [4])) for part in (tf.math.real, tf.math.imag)],
    MATRIX,
    MATRIX[:1],
)
case("RFFT2D", lambda x: tf.abs(tf.signal.rfft2d(x, [4, 4])), normal(2, 4, 4))
case("Conv of frames", lambda x: tf.signal.frame(x, 3, 2, axis=0), normal(7, 4), *SHAPES)


def decoded(scores, lengths):
    return tf.sparse.to_dense(tf.nn.ctc_greedy_decoder(scores, lengths)[0][0], -1)


case(
    "CTCGreedyDecoder",
    decoded,
    *((normal(4, 2, 3), n) for n in (i(4, 2), i(0, 4), i(5, 1), i(0, 0))),
    (np.zeros((4, 2, 3), "float32"), i(4, 2)),
)


def ragged(lengths):
    return tf.RaggedTensor.from_row_lengths(f(1, 2, 3), tf.cast(lengths, tf.int64))


LENGTHS = [i(1, 2), i(0, 3), i(3, 0), i(2, 2), i(4, -1)]
case("RaggedTensorToTensor", lambda n: ragged(n).to_tensor(), *LENGTHS)
case("RaggedTensorToSparse", lambda n: ragged(n).to_sparse().indices, *LENGTHS)
case("RaggedGather", lambda ids: tf.gather(ragged(i(1, 0, 2)), ids).values, *IDS[:3])
case("RaggedRange", lambda n: tf.ragged.range(n).values, *LENGTHS)
case("SparseReshape", lambda x: tf.sparse.reshape(tf.sparse.from_dense(x), [-1, 2]).indices, TIES, TIES * 0)
case(
    "non-max suppression",
    lambda boxes, scores: [tf.image.non_max_suppression(boxes, scores, 2)],
    (f([0, 0, 1, 1], [0, 0, 1, 0.9], [2, 2, 3, 3]), f(0.5, 0.9, 0.1)),
    (f([0, 0, 1, 1], [1, 0.9, 0, 0], [2, 2, 3, 3]), f(0.5, 0.5, 0.5)),
)


def asserted(x):
    tf.Assert(tf.reduce_all(x < 50), ["too large"])
    return x + 1


def guarded(x):
    tf.debugging.assert_non_negative(x)
    return x + 1


def checked_aside(x):
    tf.debugging.check_numerics(tf.math.log(x), "not positive")
    return x + 1


def summed_in_a_loop(x, read=lambda row: row):
    rows = tf.TensorArray(tf.float32, tf.shape(x)[0], element_shape=[4]).unstack(x)

    def body(at, total, sums):
        total += read(rows.read(at))
        return at + 1, total, sums.write(at, total)

    start = 0, tf.zeros(4), tf.TensorArray(tf.float32, tf.shape(x)[0], element_shape=[4])
    return tf.while_loop(lambda at, *_: at < rows.size(), body, start)[2].stack()


def weighed_from_the_third_row(x):
    """A bare While, whose first two variables are no counter from 0 and no limit."""
    start = [tf.constant(2), tf.constant(1), tf.zeros(4), x]
    specs = [tf.TensorSpec.from_tensor(each) for each in start]

    def test(at, stride, total, rows):
        return at < tf.shape(rows)[0]

    def step(at, stride, total, rows):
        return at + stride, stride, total + rows[at] * tf.cast(at, tf.float32), rows

    cond, body = (tf.function(each, autograph=False).get_concrete_function(*specs) for each in (test, step))
    for function in (cond, body):
        function.add_to_graph()
    end, _, total, _ = raw.While(input=start, cond=cond, body=body)
    return [end, total]


def calling_the_same_inside_a_loop_and_out(x):
    """Once the calls are expanded, nodes of the body have the names of nodes outside it."""
    scaled = tf.function(lambda value, factor: value * factor + 1)
    first = scaled(x, tf.constant(3.0))
    return tf.while_loop(lambda at, _: at < 3, lambda at, y: (at + 1, tf.tanh(scaled(y, first))), (0, first))[
        1
    ]


def joined_in_a_settled_branch(x):
    axis, choice = tf.where(True, 1, 0), tf.equal(tf.constant(1) + 1, 2)
    return tf.cond(choice, lambda: tf.concat([x, -x], axis), lambda: tf.concat([-x, x], axis))


def with_the_last_two_values(x):
    def step(at, last, before, oldest):
        return at + 1, tf.tanh(last + 2 * before - oldest), last, before

    return tf.while_loop(lambda at, *_: at < 4, step, (0, x, -x, x * x))[1:]


case("Assert", asserted, POSITIVE, POSITIVE * 100, spoiled(POSITIVE, NAN), f())
case("assert_non_negative", guarded, POSITIVE, -POSITIVE, f())
case("CheckNumerics", lambda x: tf.tanh(tf.debugging.check_numerics(x, "bad")), *ROWS)
case("CheckNumerics that nothing reads", checked_aside, POSITIVE, POSITIVE * 0)
case("EnsureShape", lambda x: tf.ensure_shape(x, [3, 4]) + 1, *SHAPES)
case("StatelessIf", lambda x: tf.cond(x[0] > 0, lambda: x + 1, lambda: x * 2), POSITIVE, -POSITIVE, EDGES)
case(
    "Assert in a branch",
    lambda x: tf.cond(x[0] > 0, lambda: asserted(x), lambda: x * 2),
    POSITIVE,
    POSITIVE * 100,
    spoiled(POSITIVE * 100, -1, 0),
)
case("StatelessWhile", summed_in_a_loop, *SHAPES[:-1])
case("a bare While", weighed_from_the_third_row, normal(5, 4), *SHAPES)
case("namesakes in a loop", calling_the_same_inside_a_loop_and_out, *SHAPES)
case("an axis from outside a settled branch", joined_in_a_settled_branch, *SHAPES)
case("variables that move along in a loop", with_the_last_two_values, *SHAPES)
case("Assert in a loop", lambda x: summed_in_a_loop(x, asserted), *SHAPES[:-1], spoiled(MATRIX, 99))
case("Rank", lambda x: raw.Rank(input=x), *SHAPES)
case("L2Loss", tf.nn.l2_loss, *ROWS)
case("Bitcast", lambda x: tf.bitcast(x, tf.int32), POSITIVE, EDGES)

# The ops that are spelled out
for name in "BesselI0e BesselI1e Digamma Erfinv Lgamma Ndtri".split():
    case(
        name,
        lambda x, name=name: getattr(raw, name)(x=x),
        POSITIVE,
        EDGES,
        np.linspace(-9, 9, 201, dtype="f"),
    )
for name in "BesselI0 BesselI1".split():
    case(name, lambda x, name=name: getattr(raw, name)(x=x), POSITIVE, EDGES[3:16], f(NAN))
SMALL = f(1e-12, -1e-9, 1e-7, -1e-5, 1e-3, 0.019, 0.021, -0.03)
for name in "Asinh Atanh Erf Erfinv Expm1 Log1p Sinh".split():
    case(f"{name} near 0", lambda x, name=name: getattr(raw, name)(x=x) / x, SMALL)
case("Ndtri in the tails", tf.math.ndtri, f(1e-30, 1e-12, 1e-5, 1e-3, 0.9999))
LARGE = np.int64([2**62 + 12345, -(2**62) - 7, 2**63 - 1, 2**40 + 1, 2**24 + 1, 1000003, -7, -1, 1, 3])
for name in "BitwiseAnd BitwiseOr BitwiseXor Div FloorDiv FloorMod TruncateDiv TruncateMod".split():
    case(f"{name} of int64", lambda x, y, name=name: getattr(raw, name)(x=x, y=y), pairs(LARGE))
case(
    "moves of int64",
    lambda x: [
        tf.argmax(x, 1),
        tf.argmin(x, 0),
        tf.unstack(x),
        tf.split(x, 2, -2),
        tf.nn.relu(x),
        tf.nn.relu6(x),
    ],
    LARGE.reshape(2, 5),
    np.int64([[3, 3, 1, 1, 2]] * 2),
)
case(
    "linear algebra of integers",
    lambda x: [tf.matmul(x, x, transpose_b=True), tf.nn.bias_add(x, x[0]), raw.Round(x=x)],
    i([-7, 2, 1], [4, 2**14, -1]),
)
for dtype in ("uint8", "int16"):
    case(
        f"arithmetic on {dtype}",
        lambda x, y: [
            [x + y, x - y, x * y, x // y, x % y, x & y, x | y, x ^ y, tf.maximum(x, y), tf.minimum(x, y)],
            [x > y, x >= y, x < y, x <= y, x == y, x != y, tf.where(x > y, x, y), tf.pad(x, [[1, 0]])],
            [
                each(x)
                for each in (tf.argmax, tf.argmin, tf.cumsum, tf.reduce_max, tf.reduce_min, tf.reduce_sum)
            ],
        ],
        pairs(i(1, 3, 127, 200, -2).astype(dtype)),
    )
case("Abs of int16", tf.abs, WHOLE.astype("int16"))
case("FloorDiv of int64 by 0", lambda x, y: x // y, (LARGE, LARGE), (LARGE, LARGE * 0))
case("sizes of int64", lambda x: [tf.abs(x), tf.sign(x), tf.square(x % 2**31)], LARGE)
case("Mod", lambda x, y: raw.Mod(x=x, y=y), pairs(f(-7.5, -2, 0.5, 2, 3)), pairs(f(NAN, INF, 0, 1, -1)))
case(
    "sign bit",
    lambda x: tf.bitwise.bitwise_and(tf.bitcast(x, tf.int32), -(2**31)) < 0,
    POSITIVE,
    f(0.0, -0.0, INF, -INF, 1, -1, 3e38, -3e38),
)
case(
    "quotient of integers",
    lambda x, y: [tf.cast(x / y, tf.int32), tf.cast(x / 3, tf.float32)],
    pairs(i(*WHOLE, 2**31 - 1)),
)
for name, keys in {"many": [7, -3, 2**40, 0, 11, 12, 99], "one": [7]}.items():
    entries = tf.lookup.KeyValueTensorInitializer(np.int64(keys), np.arange(len(keys)) + 1)
    table = tf.lookup.StaticHashTable(entries, -5)
    case(
        f"lookup among {name}",
        lambda x, table=table: table.lookup(x) + table.size(),
        np.int64([[7, -3, 2**40, 0, 11, 12, 99], [8, -4, 2**40 + 1, 1, -(2**62), 13, 100]]),
        np.zeros((0, 7), "int64"),
        tables=(table,),
    )
case("Bucketize of integers", lambda x: raw.Bucketize(input=x, boundaries=[-1, 0.5, 3]), WHOLE)
case(
    "searchsorted",
    lambda x: [tf.searchsorted([[-1, 0.5, 0.5, 3]], x, side) for side in ("left", "right")],
    POSITIVE[None],
    EDGES[None],
)
case(
    "InTopKV2",
    lambda x, ids: tf.math.in_top_k(ids, x, 2),
    *((x, i(0, 3, 1)) for x in [*with_edges(MATRIX), TIES]),
    (MATRIX, i(-1, 4, 2)),
)
for name, function in {"Cumprod": tf.math.cumprod, "logsumexp": tf.math.cumulative_logsumexp}.items():
    case(
        f"running {name}",
        lambda x, function=function: [function(x, 0), function(x, 0, reverse=True), function(x, -1)],
        normal(9, 4),
        *SHAPES[1:-1],
        more_nan=name == "logsumexp",
    )
case("exclusive Cumprod", lambda x: tf.math.cumprod(x, 1, exclusive=True), MATRIX, TIES)
case("Roll along two axes", lambda x, n: tf.roll(x, n, [0, -1]), (MATRIX, i(1, 2)), (MATRIX[:2], i(-7, 4)))
case("weighted Bincount", lambda ids: raw.Bincount(arr=ids, size=3, weights=f(0.5, 2)), *IDS[:-1])
case("Cross", tf.linalg.cross, *((x[:, :3], TIES[:, :3]) for x in with_edges(MATRIX)))
case("EuclideanNorm", lambda x: tf.math.reduce_euclidean_norm(x, 1), *ROWS)

case("Empty", lambda n: raw.Empty(shape=n, dtype=tf.float32, init=True), i(2, 3), i(0, 1))
case("a diagonal set aside", lambda x: tf.linalg.set_diag(x, x[:, 0, :2] * 2, k=2), CUBE, CUBE[:1])
case(
    "XlaDynamicUpdateSlice",
    lambda x, at: dynamic_update_slice(x, tf.constant(TIES[:2, :3]), at),
    *((MATRIX, at) for at in (i(1, 1), i(0, 0), i(-1, 3))),
)
case("diagonals aside", lambda x: [tf.linalg.diag_part(x, k=k) for k in (-1, 2)], CUBE, CUBE[:, :2])

SQUARE = normal(2, 3, 3) + f([0, 3, 0], [0, 0, 3], [3, 0, 0])
SQUARES = [SQUARE, SQUARE[:1, 1:, 1:], spoiled(SQUARE[:1], 0, slice(3))]
case("MatrixInverse", lambda x: [tf.linalg.inv(x), tf.linalg.inv(x, adjoint=True)], *SQUARES)
case("MatrixSolve", lambda x: tf.linalg.solve(x, tf.sin(x[..., :2])), *SQUARES)
case(
    "MatrixTriangularSolve",
    lambda x: [tf.linalg.triangular_solve(x + 5, x[0], lower, adjoint=lower) for lower in (True, False)],
    *SQUARES[:2],
)
case("determinants", lambda x: [tf.linalg.det(x), *tf.linalg.slogdet(x)], *SQUARES)
case("Cholesky", tf.linalg.cholesky, SQUARE @ SQUARE.swapaxes(1, 2), f([[4, 9], [2, 3]]))
# Above the diagonal of a factor that failed, TensorFlow leaves whatever was in memory.
case(
    "Cholesky of an indefinite matrix",
    lambda x: tf.linalg.band_part(tf.linalg.cholesky(x), -1, 0),
    f([[4, 2], [2, 3]]),
    f([[1, 2], [2, 1]]),
)

WAVE = normal(100, 2)
for squared in (False, True):
    case(
        f"AudioSpectrogram, squared {squared}",
        lambda x, s=squared: raw.AudioSpectrogram(input=x, window_size=24, stride=10, magnitude_squared=s),
        WAVE,
        WAVE[:24],
        WAVE * 0,
        spoiled(WAVE, NAN, 70),
        more_nan=True,
    )
POWERS = normal(2, 3, 65) ** 2
case(
    "Mfcc",
    lambda x, rate: raw.Mfcc(spectrogram=x, sample_rate=rate[0], filterbank_channel_count=14),
    *((POWERS, i(rate)) for rate in (16000, 8000, 22050, 4000)),
    *((x, i(16000)) for x in (POWERS[:, :1], spoiled(POWERS, NAN, 0), spoiled(POWERS, NAN, 9))),
)


def on_complex(name, function, *feeds, **options):
    """Adds a case whose inputs and outputs are the parts of complex numbers."""

    def on_parts(real, imag):
        results = tf.nest.flatten(function(tf.complex(real, imag)))
        return [[tf.math.real(z), tf.math.imag(z)] if z.dtype.is_complex else z for z in results]

    case(name, on_parts, *((x, np.flip(x) + 1) for x in feeds), **options)


on_complex(
    "complex arithmetic",
    lambda z: [z * z[::-1], z / (z + 2j), tf.exp(z), tf.math.log(z), tf.sqrt(z), z**1.5, tf.square(z)],
    *SHAPES,
)
on_complex(
    "complex parts",
    lambda z: [tf.abs(z), tf.math.angle(z), tf.math.conj(z), tf.math.reciprocal(z), tf.ones_like(z)],
    *SHAPES,
    TIES - 1.5,
)
on_complex(
    "complex comparisons and casts",
    lambda z: [z == z[:1], z != z[:1], tf.cast(tf.cast(tf.math.imag(z), z.dtype) * 1j - z, tf.float32)],
    *SHAPES[:-1],
)
on_complex(
    "complex products",
    lambda z: [
        tf.matmul(z, z, transpose_b=True),
        tf.matmul(z[None], z[None], adjoint_b=True),
        tf.einsum("ij,kj->ik", z, z),
        tf.linalg.adjoint(z),
    ],
    *SHAPES[:-1],
)
on_complex(
    "complex values that move",
    lambda z: [
        tf.pad(tf.transpose(z)[1:], [[1, 0], [0, 2]]),
        tf.concat(tf.split(z, 2, 1), 0),
        tf.reduce_sum(tf.stack([z, -z * 2]), 0),
        tf.where(tf.abs(z) > 1, z, 0),
        tf.identity_n([z, tf.shape(z)]),
    ],
    *SHAPES[:-1],
)
on_complex(
    "complex values in a loop",
    lambda z: tf.scan(lambda total, row: total * 0.5j + row, z, tf.zeros(4, z.dtype)),
    *SHAPES[:-1],
)
on_complex(
    "complex values in a branch",
    lambda z: tf.cond(tf.math.real(z[0, 0]) > 0, lambda: z * 1j, lambda: z + 1),
    MATRIX,
    -MATRIX,
)
for name in "fft ifft fft2d ifft2d fft3d ifft3d irfft irfft2d irfft3d".split():
    on_complex(name, getattr(tf.signal, name), CUBE)
on_complex("fft of any length", lambda z: [tf.signal.fft(z), tf.signal.irfft(z)], MATRIX, normal(3, 9))
on_complex("long fft", lambda z: [tf.signal.fft(z) / 9, tf.signal.irfft(z, [315])], normal(2, 330))
case(
    "long rfft", lambda x: tf.abs(tf.signal.rfft(x, [512])) / 9, normal(2, 520), spoiled(normal(2, 520), NAN)
)
case("rfft of odd length", lambda x: tf.math.angle(tf.signal.rfft(x, [3])), MATRIX, -abs(MATRIX))
case("angle of real bins", lambda x: tf.math.angle(tf.signal.rfft(x)), MATRIX, -MATRIX, abs(MATRIX) * 0)
case("RFFT3D", lambda x: tf.abs(tf.signal.rfft3d(x, [2, 2, 4])), CUBE)
case("RFFT of too little", lambda x: tf.abs(raw.RFFT(input=x, fft_length=[4])), MATRIX, normal(4, 3))
case(
    "overlap and add",
    lambda x: tf.signal.inverse_stft(tf.signal.stft(x, 8, 2), 8, 2),
    normal(2, 20),
    normal(1, 9),
)
