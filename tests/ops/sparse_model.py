"""kernels/attention_sparse.cu as a model: its order of work, its addresses and the MMA's layouts, in FP32."""

import ctypes
from types import SimpleNamespace

import torch

from surgery import formats
from surgery.ops.attention import hopper


def install(monkeypatch):
    monkeypatch.setattr(hopper, "_map_of", lambda x, rows=128: SimpleNamespace(x=x, rows=rows))
    monkeypatch.setattr(hopper, "_sparse_kernel", Model)


def read(address, count, dtype):
    return torch.frombuffer((ctypes.c_char * (count * dtype.itemsize)).from_address(address), dtype=dtype)


def box(tensor_map, y, z, int8):
    codes = tensor_map.x[z, y : y + tensor_map.rows]
    return codes.view(torch.int8).float() if int8 else formats.decode_e4m3(codes)


def values(address):
    """`[key, channel]` of one block, as the MMA pairs it with P and as `finish` reads the product."""
    at = torch.arange(8192)
    rows = formats.decode_e4m3(read(address, 8192, torch.uint8)[at ^ (at >> 7 & 3) << 4]).view(128, 64)
    # A thread's register of P holds the columns 2 t and 2 t + 1 of two neighbouring eights, as depths 4 t on.
    keys = [
        16 * m + 8 * eight + 2 * t + e for m in range(4) for t in range(4) for eight in (0, 1) for e in (0, 1)
    ]
    channels = [
        64 * run + 16 * t + 2 * i + e for run in (0, 1) for i in range(8) for t in range(4) for e in (0, 1)
    ]
    block = torch.empty(64, 128)
    block[torch.tensor(keys)[:, None], torch.tensor(channels)] = rows.T
    return block


class Model:
    resident_blocks = 6

    def __init__(self, kind, form, cluster):
        self.int8, self.dtype, self.cluster = kind == "int8", form.dtype, cluster

    def on(self, device):
        return self

    def __call__(self, grid, /, **fields):
        p = SimpleNamespace(**fields)
        for block in range(grid[0]):
            index = block
            while route := self.route(p, index // self.cluster, block % self.cluster):
                self.attend(p, *route)
                index += grid[0]

    def route(self, p, index, rank):
        planes, sparse, dense = p.batch * p.heads, p.sparse_tiles, p.dense_tiles
        is_dense = index < planes * dense
        plane, tile = divmod(index, dense) if is_dense else divmod(index - planes * dense, sparse)
        steps, of_sparse = p.dense_steps if is_dense else p.sparse_steps, sparse * p.sparse_steps
        first_step = plane * (of_sparse + dense * p.dense_steps) + is_dense * of_sparse + tile * steps
        return plane < planes and (
            plane,
            ((is_dense * sparse + tile) * self.cluster + rank) * 128,
            first_step,
            steps,
        )

    def attend(self, p, plane, first_slot, first_step, steps):
        if self.int8:
            q_scale = read(p.q_scale + 4 * (plane * p.slots + first_slot), 128, torch.float32)[:, None]
            v_scale = read(p.v_scale + 4 * (plane // p.sharing * 128), 128, torch.float32)
        else:
            q_scale = read(p.q_scale, 1, torch.float32) * read(p.k_scale, 1, torch.float32)
            v_scale = read(p.v_scale, 1, torch.float32)
        q, column = box(p.q, first_slot, plane, self.int8) * q_scale / 128**0.5, torch.arange(256)
        total, sums = 0, 0
        for step, words in enumerate(read(p.routes + 64 * first_step, 16 * steps, torch.int32).view(-1, 16)):
            blocks, scales = words[:4].tolist(), words[4:8].view(torch.float32) if self.int8 else [1] * 4
            k = torch.cat(
                [box(p.k, 0, block, self.int8) * scale for block, scale in zip(blocks, scales, strict=True)]
            )
            i, t, e = column // 8, column % 8 // 2, column % 2
            weights = (
                (q @ k.T).masked_fill(words[8 + 2 * t + i // 16] >> i % 16 * 2 + e & 1 == 1, -torch.inf).exp()
            )
            carry = 64 if step == p.tail_steps else 1
            total = carry * total + weights @ torch.cat([values(p.v + 8192 * block) for block in blocks])
            sums = carry * sums + weights.sum(1, keepdim=True)

        sample, head = divmod(plane, p.heads)
        ordered = sample * (p.heads + p.heads // p.sharing) + head
        tokens = read(p.order + 4 * (ordered * p.slots + first_slot), 128, torch.int32)
        out = read(p.store.dense, p.store.rows * p.store.dense_width, self.dtype).view(p.store.rows, -1, 128)
        result = (total * torch.where(sums == 0, 0, v_scale / sums)).to(self.dtype)
        out[sample * p.tokens + tokens[tokens < p.tokens], head] = result[tokens < p.tokens]
