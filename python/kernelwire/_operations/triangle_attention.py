"""The operations of AlphaFold on a pair tensor."""

from typing import Unpack

from kernelwire._operations.base import Argument, Caller, CallOptions, R, choose, reading
from kernelwire.v1 import attention_pb2, job_pb2

COMPUTE = {
    None: attention_pb2.ATTENTION_COMPUTE_UNSPECIFIED,
    "float32": attention_pb2.ATTENTION_COMPUTE_FLOAT32,
    "tf32": attention_pb2.ATTENTION_COMPUTE_TF32,
    "32F": attention_pb2.ATTENTION_COMPUTE_FLOAT32,
    "32F_FAST_TF32": attention_pb2.ATTENTION_COMPUTE_TF32,
    "CUBLAS_COMPUTE_32F": attention_pb2.ATTENTION_COMPUTE_FLOAT32,
    "CUBLAS_COMPUTE_32F_FAST_TF32": attention_pb2.ATTENTION_COMPUTE_TF32,
}


_PRECISIONS = COMPUTE | {
    "DEFAULT": attention_pb2.ATTENTION_COMPUTE_TF32,
    "TF32": attention_pb2.ATTENTION_COMPUTE_TF32,
    "TF32x3": attention_pb2.ATTENTION_COMPUTE_FLOAT32,
    "IEEE": attention_pb2.ATTENTION_COMPUTE_FLOAT32,
}
_DIRECTIONS = {
    "outgoing": attention_pb2.TriangleMultiplicativeUpdate.DIRECTION_OUTGOING,
    "incoming": attention_pb2.TriangleMultiplicativeUpdate.DIRECTION_INCOMING,
}


def _set_options(
    message: attention_pb2.TriangleAttention | attention_pb2.TriangleAttentionBackward,
    scale: float | None,
    compute: str | None,
) -> None:
    message.compute = choose("compute", compute, COMPUTE)
    if scale is not None:
        with reading("scale"):
            message.scale = float(scale)


class TriangleAttentionOperations(Caller[R]):
    """Triangle attention, its gradients, and the multiplicative update."""

    def triangle_attention(
        self,
        q: Argument,
        k: Argument,
        v: Argument,
        bias: Argument,
        mask: Argument | None = None,
        scale: float | None = None,
        compute: str | None = None,
        return_stats: bool = False,
        **options: Unpack[CallOptions],
    ) -> R:
        """Compute `softmax(scale * q.k + bias) v`, with a score of -1e9 for each masked key.

        Args:
            q: `[B, N, H, Q, D]`; float16, bfloat16 or float32. D is 1 to 7, or a multiple of 8 up
                to 128.
            k: `[B, N, H, K, D]`, of q's dtype.
            v: Like `k`.
            bias: `[B, 1, H, Q, K]`, of q's dtype or float32.
            mask: `[B, N, 1, 1, K]`, bool. True keeps the key.
            scale: `1 / sqrt(D)` by default.
            compute: `"tf32"` lets a GPU round float32 operands to 11 bits; the default is
                `"float32"`. cuBLAS's names, `"32F_FAST_TF32"` and `"32F"`, mean the same.
            return_stats: Also return `lse = log sum exp(s - amax)` and `amax = max s`.
            **options: `keep`, `timeout` and `priority`.

        Returns:
            `out`, like `q`; or `(out, lse, amax)`, the stats being float32 `[B, N, H, Q]`.
        """
        step = job_pb2.Step()
        _set_options(step.triangle_attention, scale, compute)
        step.triangle_attention.return_stats = bool(return_stats)
        return self._call(step, (q, k, v, bias, mask), options, 3 if return_stats else None)

    def triangle_attention_backward(
        self,
        dout: Argument,
        out: Argument,
        lse: Argument,
        amax: Argument,
        q: Argument,
        k: Argument,
        v: Argument,
        bias: Argument,
        mask: Argument | None = None,
        scale: float | None = None,
        compute: str | None = None,
        **options: Unpack[CallOptions],
    ) -> R:
        """Return `(dq, dk, dv, dbias)`, each like its input, for the cotangent `dout`.

        `out`, `lse` and `amax` are what `triangle_attention` gave for the arguments after them.
        `gpu.grad` takes this step by itself.
        """
        step = job_pb2.Step()
        _set_options(step.triangle_attention_backward, scale, compute)
        return self._call(step, (q, k, v, bias, mask, out, lse, amax, dout), options, 4)

    def triangle_multiplicative_update(
        self,
        x: Argument,
        direction: str = "outgoing",
        mask: Argument | None = None,
        norm_in_weight: Argument | None = None,
        norm_in_bias: Argument | None = None,
        p_in_weight: Argument | None = None,
        p_in_bias: Argument | None = None,
        g_in_weight: Argument | None = None,
        g_in_bias: Argument | None = None,
        norm_out_weight: Argument | None = None,
        norm_out_bias: Argument | None = None,
        p_out_weight: Argument | None = None,
        p_out_bias: Argument | None = None,
        g_out_weight: Argument | None = None,
        g_out_bias: Argument | None = None,
        eps: float = 1e-5,
        precision: str | None = None,
        **options: Unpack[CallOptions],
    ) -> R:
        """Compute AlphaFold's multiplicative update, with the arguments of cuEquivariance's.

        With `y = norm_in(x)`, `a` and `b` are the halves of `mask * sigmoid(g_in(y)) * p_in(y)`,
        and the result is `sigmoid(g_out(y)) * p_out(norm_out(t))`. The four projections need their
        weights; any other parameter may be left out.

        Args:
            x: `[..., N, N, C]`, of a float dtype.
            direction: For `"outgoing"`, `t[i, j]` is the sum over k of `a[i, k] * b[j, k]`; for
                `"incoming"`, of `a[k, i] * b[k, j]`.
            mask: Broadcasts to `[..., N, N]`; bools or numbers.
            norm_in_weight: `[C]`.
            norm_in_bias: `[C]`.
            p_in_weight: `[2 H, C]`.
            p_in_bias: `[2 H]`.
            g_in_weight: `[2 H, C]`.
            g_in_bias: `[2 H]`.
            norm_out_weight: `[H]`.
            norm_out_bias: `[H]`.
            p_out_weight: `[O, H]`.
            p_out_bias: `[O]`.
            g_out_weight: `[O, C]`.
            g_out_bias: `[O]`.
            eps: What both norms add to the variance.
            precision: `"tf32"` lets a GPU round float32 factors to 11 bits. cuEquivariance's names
                `"TF32"` and `"DEFAULT"` mean that too, and `"IEEE"` and `"TF32x3"` full float32.
            **options: `keep`, `timeout` and `priority`.

        Returns:
            `[..., N, N, O]`, of x's dtype. It does not include `x`.
        """
        step = job_pb2.Step()
        step.triangle_multiplicative_update.direction = choose("direction", direction, _DIRECTIONS)
        step.triangle_multiplicative_update.compute = choose("precision", precision, _PRECISIONS)
        with reading("eps"):
            step.triangle_multiplicative_update.eps = float(eps)
        inputs = (
            *(x, p_in_weight, g_in_weight, p_out_weight, g_out_weight, mask),
            *(norm_in_weight, norm_in_bias, p_in_bias, g_in_bias),
            *(norm_out_weight, norm_out_bias, p_out_bias, g_out_bias),
        )
        return self._call(step, inputs, options)
