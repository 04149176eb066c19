"""FLUX.1's double- and single-stream blocks on fused kernels."""

import warnings
from typing import Any

import torch
from diffusers.models import normalization
from diffusers.models.transformers import transformer_flux as stock
from torch import Tensor, nn

from surgery import formats
from surgery.ops.operand import DENSE, Modulation, Operand, Store
from surgery.runtime.attention import KEY, QUERY, FusedAttention, Rope
from surgery.runtime.gradients import without_gradients
from surgery.runtime.linear import unloaded
from surgery.runtime.producers import Epilogue, dense, emit, norm
from surgery.runtime.projections import feed_forward, modulate, project
from surgery.runtime.sites import FusedBlock

SHIFT, SCALE, GATE, MLP_SHIFT, MLP_SCALE, MLP_GATE = range(6)
FP16_MAX = 65504
_QKV = ("to_qkv", ("to_q", "to_k", "to_v"))
_ADDED_QKV = ("to_added_qkv", ("add_q_proj", "add_k_proj", "add_v_proj"))


class _AdaLayerNorm(nn.Module):
    """Holds its linear's bias as `modulation_bits`, with the `1 +` of the scale rows folded in."""

    linear: Any
    silu: Any
    norm: Any
    modulation_bits: Tensor

    @classmethod
    def adopt(cls, module: Any) -> None:
        module.__class__ = cls
        width = module.linear.in_features
        module.linear.bias = None
        module.modulation_bits = unloaded(module.linear.out_features // width, width)

    def _fused(self, x: Tensor, emb: Tensor, store: Store, fuse: bool) -> tuple[Operand, Modulation]:
        table = self.modulation_bits
        rows = Modulation(modulate(self.linear, emb, table).view(-1, *table.shape))
        return norm(fuse, x, store, self.norm.eps, rows, shift=SHIFT, scale=SCALE)[1], rows

    def _stock(self, x: Tensor, emb: Tensor) -> tuple[Tensor, ...]:
        table = formats.from_bits(self.modulation_bits)
        rows = (self.linear(self.silu(emb)).view(-1, *table.shape) + table).unbind(1)
        modulated = self.norm(x) * rows[SCALE][:, None] + rows[SHIFT][:, None]
        rest = [row - 1 if index == MLP_SCALE else row for index, row in enumerate(rows) if index >= GATE]
        return tuple(tensor.to(x.dtype) for tensor in (modulated, *rest))


class AdaLayerNormZero(_AdaLayerNorm, normalization.AdaLayerNormZero):
    def forward(
        self,
        x: Tensor,
        timestep: Tensor | None = None,
        class_labels: Tensor | None = None,
        hidden_dtype: torch.dtype | None = None,
        emb: Any = None,
        store: Store | None = None,
        fuse: bool = True,
    ) -> Any:
        """Given a store, returns the stored norm and all six rows. Without one, the stock tuple."""
        return self._stock(x, emb) if store is None else self._fused(x, emb, store, fuse)


class AdaLayerNormZeroSingle(_AdaLayerNorm, normalization.AdaLayerNormZeroSingle):
    def forward(self, x: Tensor, emb: Any = None, store: Store | None = None, fuse: bool = True) -> Any:
        return self._stock(x, emb) if store is None else self._fused(x, emb, store, fuse)


class FluxAttention(FusedAttention, stock.FluxAttention):
    def forward(  # type: ignore[override]
        self,
        hidden_states: Any,
        encoder_hidden_states: Any = None,
        attention_mask: Tensor | None = None,
        image_rotary_emb: Any = None,
        store: Store = DENSE,
        context_store: Store = DENSE,
        **kwargs: Any,
    ) -> Any:
        """The stores are for `to_out` and `to_add_out`. A single-stream block gets its `Operand` back."""
        x, context, mask, rope = hidden_states, encoder_hidden_states, attention_mask, image_rotary_emb
        plain = not isinstance(x, Operand)
        if plain:
            if self.needs_processor():
                self.require_ports()
                return stock.FluxAttention.forward(self, x, context, mask, rope, **kwargs)
            if torch.is_grad_enabled():
                return without_gradients(self, x, context, mask, rope, **kwargs)
            x, context = Operand(x), None if context is None else Operand(context)
        if kwargs and (
            unused := [name for name in kwargs if name not in ("ip_adapter_masks", "ip_hidden_states")]
        ):
            warnings.warn(
                f"FLUX's default attention ignores the joint_attention_kwargs {unused}.", stacklevel=2
            )
        if context is not None:
            return self._joint(x, context, mask, rope, store, context_store)

        parallel = self.processor._parallel_config
        query, key, value = self.groups[0](self.runtime.options.fuse, x)
        kind = self.choose(query, key.shape[1], mask, parallel)
        scales = self.qk_scales(kind)
        query = self.norm_q(query, rope, scales, QUERY)
        key = self.norm_k(key, rope, scales, KEY)
        out = self.attend(kind, query, key, (value,), store, mask, parallel)
        return out.dense if plain else out

    def _joint(
        self,
        x: Operand,
        context: Operand,
        mask: Tensor | None,
        rope: Rope | None,
        store: Store,
        context_store: Store,
    ) -> tuple[Tensor, Tensor]:
        fuse, parallel = self.runtime.options.fuse, self.processor._parallel_config
        q, k, v = self.groups[0](fuse, x)
        text_q, text_k, text_v = self.groups[1](fuse, context)
        batch, text, width = text_q.shape
        shape = (batch, text + q.shape[1], width)
        kind = self.choose(q, shape[1], mask, parallel)
        scales = self.qk_scales(kind)

        # Each norm writes its rows of the joint [text, image] buffers, so nothing is concatenated.
        dtype = q.dtype if scales is None else torch.uint8
        query, key = q.new_empty(shape, dtype=dtype), q.new_empty(shape, dtype=dtype)
        self.norm_added_q(text_q, rope, scales, QUERY, query, 0)
        self.norm_q(q, rope, scales, QUERY, query, text)
        if kind == "bf16":
            values: tuple[Tensor, ...] = (v.new_empty(shape),)
            self.norm_added_k(text_k, rope, None, KEY, key, 0, text_v, values[0])
            self.norm_k(k, rope, None, KEY, key, text, v, values[0])
        else:
            values = (text_v, v)
            self.norm_added_k(text_k, rope, scales, KEY, key, 0)
            self.norm_k(k, rope, scales, KEY, key, text)

        out = dense(self.attend(kind, query, key, values, DENSE, mask, parallel))
        text_out, image_out = out.split_with_sizes((text, q.shape[1]), 1)
        return (
            dense(project(fuse, self.to_out._modules["0"], emit(fuse, image_out, store))),
            dense(project(fuse, self.to_add_out, emit(fuse, text_out, context_store))),
        )


class _FluxBlock(FusedBlock):
    attentions = ("attn",)

    attn: Any

    def forward(
        self,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        temb: Tensor,
        image_rotary_emb: Rope | None = None,
        joint_attention_kwargs: dict[str, Any] | None = None,
    ) -> tuple[Tensor, Tensor]:
        args = (hidden_states, encoder_hidden_states, temb, image_rotary_emb, joint_attention_kwargs or {})
        return without_gradients(self, *args) if torch.is_grad_enabled() else self.replayer(self, *args)


class FluxTransformerBlock(_FluxBlock, stock.FluxTransformerBlock):
    stream = "dual"

    def swap_parts(self) -> None:
        AdaLayerNormZero.adopt(self.norm1)
        AdaLayerNormZero.adopt(self.norm1_context)
        FluxAttention.adopt(self.attn, self.runtime, _QKV, _ADDED_QKV)

    def compute(self, x: Tensor, c: Tensor, temb: Tensor, rope: Rope | None, extra: dict[str, Any]) -> Any:
        if self.parts.disturbed():
            return stock.FluxTransformerBlock.forward(self, x, c, temb, rope, extra)
        fuse, mode = self.runtime.options.fuse, self.runtime.activations(x)
        attn, eps = self.attn, self.norm2.eps
        plain = attn.needs_tensors()

        h, rows = self.norm1(x, emb=temb, store=self.store("attn_in", mode, plain), fuse=fuse)
        c_h, c_rows = self.norm1_context(
            c, emb=temb, store=self.store("context_attn_in", mode, plain), fuse=fuse
        )
        if plain:
            outputs = attn(
                hidden_states=h.dense, encoder_hidden_states=c_h.dense, image_rotary_emb=rope, **extra
            )
        else:
            store, c_store = self.store("attn_out", mode), self.store("context_attn_out", mode)
            outputs = attn(h, c_h, image_rotary_emb=rope, store=store, context_store=c_store, **extra)

        store = self.store("ff_in", mode)
        x, h = norm(fuse, x, store, eps, rows, shift=MLP_SHIFT, scale=MLP_SCALE, branch=outputs[0], gate=GATE)
        x = feed_forward(fuse, self.ff, h, self.store("ff_hidden", mode), x, rows, MLP_GATE)
        if len(outputs) == 3:  # IP-Adapter's
            x = x + outputs[2]

        store = self.store("context_ff_in", mode)
        c, h = norm(
            fuse, c, store, eps, c_rows, shift=MLP_SHIFT, scale=MLP_SCALE, branch=outputs[1], gate=GATE
        )
        c = feed_forward(fuse, self.ff_context, h, self.store("context_ff_hidden", mode), c, c_rows, MLP_GATE)
        if c.dtype == torch.float16:
            c.clamp_(-FP16_MAX, FP16_MAX)
        return c, x


class FluxSingleTransformerBlock(_FluxBlock, stock.FluxSingleTransformerBlock):
    stream = "single"

    def swap_parts(self) -> None:
        AdaLayerNormZeroSingle.adopt(self.norm)
        FluxAttention.adopt(self.attn, self.runtime, _QKV)

    def compute(
        self, image: Tensor, text: Tensor, temb: Tensor, rope: Rope | None, extra: dict[str, Any]
    ) -> Any:
        if self.parts.disturbed():
            return stock.FluxSingleTransformerBlock.forward(self, image, text, temb, rope, extra)
        x = _join(text, image)
        fuse, mode = self.runtime.options.fuse, self.runtime.activations(x)
        attn, (batch, tokens, width) = self.attn, x.shape
        plain = attn.needs_tensors()

        h, rows = self.norm(x, temb, self.store("attn_in", mode, plain), fuse)

        # Attention and the MLP each fill their columns of the operand that `proj_out` reads.
        store = self.store("proj_out_in", mode)
        both = store.allocate(x, (batch, tokens, width + self.mlp_hidden_dim), x.dtype)
        left, right = Store(*store[:4], both, 0), Store(*store[:4], both, width)
        project(fuse, self.proj_mlp, h, Epilogue(True, right))
        if plain:
            emit(fuse, attn(hidden_states=h.dense, image_rotary_emb=rope, **extra), left)
        else:
            attn(h, image_rotary_emb=rope, store=left, **extra)

        x = dense(project(fuse, self.proj_out, both, Epilogue(False, DENSE, x, rows, GATE)))
        if x.dtype == torch.float16:
            x.clamp_(-FP16_MAX, FP16_MAX)
        return x[:, : text.shape[1]], x[:, text.shape[1] :]


def _join(text: Tensor, image: Tensor) -> Tensor:
    """`[text, image]` along tokens. The previous block's two outputs are that tensor already."""
    if not torch.compiler.is_compiling() and type(text) is Tensor and type(image) is Tensor:
        batch, tokens, width = text.shape
        strides, gap = text.stride(), tokens * width
        # Equal distances in the storage and in memory: the two are views of one allocation.
        if (
            image.stride() == strides
            and strides[1:] == (width, 1)
            and image.storage_offset() - text.storage_offset() == gap
            and image.data_ptr() - text.data_ptr() == gap * text.element_size()
        ):
            return text.as_strided((batch, tokens + image.shape[1], width), strides)
    return torch.cat([text, image], 1)


BLOCKS: dict[type, Any] = {
    stock.FluxTransformerBlock: FluxTransformerBlock,
    stock.FluxSingleTransformerBlock: FluxSingleTransformerBlock,
}
