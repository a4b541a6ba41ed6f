"""The aten operators that a `Program` may call.

A program may come from a file, so these are listed, rather than the ones to avoid. None writes to
its arguments, opens a file, or reads memory that it was not given.
"""

from collections.abc import Callable
from typing import Any

import torch

# Beside these, every operator that torch tags as pointwise.
_LISTED = """
    full arange to reshape expand repeat tile repeat_interleave permute transpose t mT numpy_T
    swapaxes swapdims movedim moveaxis flip roll rot90 unfold diagonal diag_embed tril triu
    cat concat concatenate stack hstack vstack dstack column_stack
    split split_with_sizes chunk unsafe_split unsafe_chunk tensor_split unbind
    slice select narrow index index_select gather take_along_dim bucketize searchsorted
    slice_scatter select_scatter scatter scatter_add index_put index_add index_copy index_fill
    copy fill zero masked_fill where embedding embedding_bag one_hot
    pad constant_pad_nd pixel_shuffle pixel_unshuffle channel_shuffle im2col col2im
    linear bilinear matmul mm bmm mv addmm baddbmm einsum tensordot linalg_matmul linalg_vecdot
    conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution
    upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d
    upsample_bicubic2d upsample_trilinear3d _upsample_nearest_exact1d _upsample_nearest_exact2d
    _upsample_bilinear2d_aa _upsample_bicubic2d_aa grid_sampler affine_grid_generator
    avg_pool1d avg_pool2d avg_pool3d max_pool1d max_pool2d max_pool3d
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d
    adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d
    batch_norm instance_norm layer_norm group_norm rms_norm _weight_norm
    scaled_dot_product_attention lstm gru rnn_tanh rnn_relu lstm_cell gru_cell
    relu relu6 leaky_relu prelu elu selu celu gelu silu mish glu softplus log_sigmoid threshold
    hardtanh hardswish hardsigmoid hardshrink softshrink softmax log_softmax
    sum mean prod var std var_mean std_mean amax amin aminmax max min argmax argmin all any
    logsumexp cumsum cumprod sort argsort topk median norm linalg_norm linalg_vector_norm
    cosine_similarity pairwise_distance cdist square rsub multiply divide true_divide subtract
    floor_divide negative absolute clip isfinite isclose __and__ __or__ __xor__
    special_expit special_erf special_softmax
"""
_NAMES = frozenset(_LISTED.split())


def _item(values: Any, index: int) -> Any:
    return values[index]


def operator_named(name: str) -> Callable[..., Any] | None:
    """The operator called "linear.default" or the like, or None if a program may not call it."""
    if name == "item":  # one of the results of an operator that has several
        return _item
    packet, _, overload = name.partition(".")
    found = getattr(getattr(torch.ops.aten, packet, None), overload, None)
    if not isinstance(found, torch._ops.OpOverload) or found._schema.is_mutable:  # noqa: SLF001
        return None
    if not any("Tensor" in str(result.type) for result in found._schema.returns):  # noqa: SLF001
        return None
    if packet in _NAMES:
        return found
    pointwise = torch.Tag.pointwise in found.tags and not packet.startswith("_")
    return found if pointwise and torch.Tag.nondeterministic_seeded not in found.tags else None


def updates_statistics(name: str, args: list[Any], kwargs: dict[str, Any]) -> bool:
    """The one way in which a listed operator writes to an argument, though its schema denies it."""
    if name not in ("batch_norm.default", "instance_norm.default"):
        return False
    if kwargs or len(args) < 6:
        return True
    mean, variance, from_the_batch = args[3:6]
    return bool(from_the_batch) and (mean is not None or variance is not None)
