"""Wan's transformer block on fused kernels."""

from typing import Any

import torch
from diffusers.models import normalization
from diffusers.models.transformers import transformer_wan as stock
from torch import Tensor, nn

from surgery import formats
from surgery.ops.operand import DENSE, Modulation, Operand, Store
from surgery.runtime.attention import KEY, QUERY, FusedAttention, Rope
from surgery.runtime.gradients import without_gradients
from surgery.runtime.linear import PackedLinear, unloaded
from surgery.runtime.producers import NOTHING, Epilogue, dense, emit, norm
from surgery.runtime.projections import feed_forward, project
from surgery.runtime.sites import FusedBlock

SHIFT, SCALE, GATE, FFN_SHIFT, FFN_SCALE, FFN_GATE = range(6)
TEXT_TOKENS = 512  # in image-to-video, whatever precedes them in the context is the image


class FP32LayerNorm(normalization.FP32LayerNorm):
    """`norm2`. Given a store, it first adds the gated branch, and returns the sum and its norm."""

    def forward(self, x: Tensor, store: Store | None = None, fuse: bool = True, **gated: Any) -> Any:  # type: ignore[override]
        if store is None:
            return super().forward(x)
        return norm(fuse, x, store, self.eps, weight=self.weight, bias=self.bias, **gated)


class WanAttention(FusedAttention, stock.WanAttention):
    def forward(
        self,
        hidden_states: Any,
        encoder_hidden_states: Any = None,
        attention_mask: Tensor | None = None,
        rotary_emb: Rope | None = None,
        store: Store = DENSE,
        epilogue: Epilogue = NOTHING,
        **kwargs: Any,
    ) -> Tensor:
        """From a fused block, the context is `(text, image or None)`; the last two are for `to_out`."""
        x, context = hidden_states, encoder_hidden_states
        if not isinstance(x, Operand):
            if kwargs or self.needs_processor() or self.is_cross_attention == (context is None):
                self.require_ports()
                return stock.WanAttention.forward(self, x, context, attention_mask, rotary_emb, **kwargs)
            if torch.is_grad_enabled():
                return without_gradients(self, x, context, attention_mask, rotary_emb)
            x = Operand(x)
            if context is not None:
                context = [None if part is None else Operand(part) for part in self.split(context)]

        fuse, children = self.runtime.options.fuse, self._modules
        image = parallel = None
        if context is None:
            query, key, value = self.groups[0](fuse, x)
            parallel = self.processor._parallel_config
        else:
            query = dense(project(fuse, children["to_q"], x))
            key, value = self.groups[0](fuse, context[0])
            image = context[1]

        keys = key.shape[1]
        if image is not None:
            image_key, image_value = self.groups[1](fuse, image)
            keys = min(keys, image_key.shape[1])
        kind = self.choose(query, keys, attention_mask, parallel)
        scales = self.qk_scales(kind)
        query = self.norm_q(query, rotary_emb, scales, QUERY)
        key = self.norm_k(key, rotary_emb, scales, KEY)

        if image is None:
            out = self.attend(kind, query, key, (value,), store, attention_mask, parallel)
        else:
            image_key = self.norm_added_k(image_key, None, scales, KEY)
            from_image = dense(self.attend(kind, query, image_key, (image_value,)))
            from_text = dense(self.attend(kind, query, key, (value,), DENSE, attention_mask))
            out = emit(fuse, from_text, store, addend=from_image)
        return dense(project(fuse, self.to_out._modules["0"], out, epilogue))

    def add_to(self, added: Epilogue, *args: Any) -> tuple[Tensor, Tensor | None]:
        """The stream after a fused call, and the branch if the next norm has still to add it.

        A packed `to_out` adds it in its epilogue, which spares writing and reading it.
        """
        if type(self.to_out._modules["0"]) is PackedLinear:
            return self(*args, added), None
        assert added.residual is not None
        return added.residual, self(*args)

    def split(self, context: Tensor) -> tuple[Tensor, Tensor | None]:
        """The text and the image tokens."""
        images = context.shape[1] - TEXT_TOKENS
        if self.added_kv_proj_dim is None or images == 0:
            return context, None
        return context[:, images:], context[:, :images]


class WanTransformerBlock(FusedBlock, stock.WanTransformerBlock):
    stream = "wan"
    attentions = ("attn1", "attn2")

    attn1: Any
    attn2: Any
    modulation_bits: Tensor

    def swap_parts(self) -> None:
        table: Any = self._parameters.pop("scale_shift_table")
        self.modulation_bits = unloaded(*table.shape[1:])
        WanAttention.adopt(self.attn1, self.runtime, ("to_qkv", ("to_q", "to_k", "to_v")))
        image = [("to_added_kv", ("add_k_proj", "add_v_proj"))] if self.attn2.added_kv_proj_dim else []
        WanAttention.adopt(self.attn2, self.runtime, ("to_kv", ("to_k", "to_v")), *image)
        if not isinstance(self.norm2, nn.Identity):
            self.norm2.__class__ = FP32LayerNorm

    @property
    def scale_shift_table(self) -> Tensor:  # type: ignore[override]
        """The stock table, without the folded `1 +`."""
        table = formats.from_bits(self.modulation_bits).clone()
        table[SCALE::3] -= 1
        return table[None]

    def forward(
        self, hidden_states: Tensor, encoder_hidden_states: Tensor, temb: Tensor, rotary_emb: Any
    ) -> Tensor:
        if torch.is_grad_enabled():
            return without_gradients(self, hidden_states, encoder_hidden_states, temb, rotary_emb)
        return self.replayer(self, hidden_states, encoder_hidden_states, temb, rotary_emb)

    def compute(self, x: Tensor, context: Tensor, temb: Tensor, rotary_emb: Any) -> Tensor:
        if self.parts.disturbed():
            return stock.WanTransformerBlock.forward(self, x, context, temb, rotary_emb)
        fuse, mode = self.runtime.options.fuse, self.runtime.activations(x)
        attn1, attn2, norm2, eps = self.attn1, self.attn2, self.norm2, self.norm1.eps
        rows = Modulation(temb, self.modulation_bits)

        # 1. Self-attention
        plain = attn1.needs_tensors()
        _, h = norm(
            fuse, x, DENSE if plain else self.store("attn1_in", mode), eps, rows, shift=SHIFT, scale=SCALE
        )
        if plain:
            branch = attn1(h.dense, None, None, rotary_emb)
        else:
            added = Epilogue(residual=x, modulation=rows, gate=GATE)
            x, branch = attn1.add_to(added, h, None, None, rotary_emb, self.store("attn1_out", mode))
        gated: dict[str, Any] = {} if branch is None else {"modulation": rows, "branch": branch, "gate": GATE}

        # 2. Cross-attention
        plain = attn2.needs_tensors()
        store = DENSE if plain else self.store("attn2_in", mode)
        if isinstance(norm2, nn.Identity):
            x, h = norm(fuse, x, store, None, **gated)
        else:
            x, h = norm2(x, store, fuse, **gated)
        if plain:
            branch = attn2(h.dense, context, None, None)
        else:
            text, image = attn2.split(context)
            text = emit(fuse, text, self.store("attn2_text", mode))
            image = None if image is None else emit(fuse, image, self.store("attn2_image", mode))
            store = self.store("attn2_out", mode)
            x, branch = attn2.add_to(Epilogue(residual=x), h, (text, image), None, None, store)

        # 3. Feed-forward
        store = self.store("ffn_in", mode)
        x, h = norm(fuse, x, store, eps, rows, shift=FFN_SHIFT, scale=FFN_SCALE, branch=branch)
        return feed_forward(fuse, self.ffn, h, self.store("ffn_hidden", mode), x, rows, FFN_GATE)


BLOCKS: dict[type, Any] = {stock.WanTransformerBlock: WanTransformerBlock}
