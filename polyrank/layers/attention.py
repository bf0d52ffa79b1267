"""Self-attention with RoPE on the paged KV cache."""

from collections.abc import Sequence

from torch import Tensor

from polyrank.kernels.interface import NO_WINDOW, Heads
from polyrank.layers.batch import Batch, LayerCache
from polyrank.layers.cache_spec import attention_spec
from polyrank.layers.linear import Linear
from polyrank.layers.norm import AdaptedNorm, norm_buffers, norms_for
from polyrank.layers.workspace import Buffer, Workspace


class Attention:
    """A `Block`. `head_norms` is empty, or holds the norms of each query head and of each key head.

    The decoder fills the buffer `rotation` with each row's cosines and sines before its first layer.
    """

    def __init__(
        self,
        qkv: Linear,
        output: Linear,
        heads: Heads,
        rotation: Buffer,
        window: int | None = None,
        head_norms: Sequence[AdaptedNorm] = (),
    ) -> None:
        self._kernels = qkv.kernels
        self._qkv = qkv
        self._output = output
        self._rotation = rotation
        self._head_norms = head_norms
        self._projected = Buffer("qkv", qkv.weight.outputs, self._kernels.activation_dtype)
        self._attended = Buffer("attended", output.weight.inputs, self._kernels.activation_dtype, zeroed=True)
        self.cache = attention_spec(self._kernels, heads, window)

    def buffers(self) -> Sequence[Buffer]:
        return [self._projected, self._attended, *norm_buffers(self.cache.heads.size)]

    def linears(self) -> Sequence[Linear]:
        return [self._qkv, self._output]

    def __call__(self, out: Tensor, x: Tensor, batch: Batch, work: Workspace, cache: LayerCache | None) -> None:
        assert cache
        qkv = work[self._projected]
        attended = work[self._attended]
        paged = batch.paged[cache.column]
        heads = self.cache.heads
        self._qkv(qkv, x, batch.adapters)
        head_norms = norms_for(batch, work, self._head_norms)
        self._kernels.rotate_and_store(qkv, cache.pages, paged, heads, work[self._rotation], head_norms)
        self._kernels.attention(attended, qkv, cache.pages, paged, heads, self.cache.window or NO_WINDOW)
        self._output(out, attended, batch.adapters)
