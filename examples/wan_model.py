"""A stand-in for the pipelines of Self-Forcing and Light Forcing, with random weights.

It has their settings and calls, and of their model only the self-attention. That is written to be
plainly right: it keeps every frame unrotated, and picks and rotates some of them on each call.
"""

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn

PASSES = 3


@dataclasses.dataclass(frozen=True)
class Config:
    layers: int = 2
    heads: int = 2
    head_dim: int = 64
    rows: int = 8
    columns: int = 16
    chunk_frames: int = 3
    local_attn_size: int = -1
    sink_size: int = 0
    long_video_gen: bool = False
    sparse_config: dict[str, Any] = dataclasses.field(default_factory=dict)


def rotary_table(head_dim: int, positions: int = 1024) -> Tensor:
    """Complex [positions, head_dim / 2]: channels for the frame, the row and the column."""
    side = head_dim // 6
    counts = (head_dim // 2 - 2 * side, side, side)
    speeds = torch.cat([1e4 ** -(torch.arange(n).double() / n) for n in counts])
    return torch.exp(1j * torch.arange(positions)[:, None] * speeds)


def rotate(x: Tensor, frames: list[int], freqs: Tensor) -> Tensor:
    """From [batch, frames, rows, columns, heads, dim] to [batch, heads, tokens, dim]."""
    pairs, side = torch.complex(x[..., 0::2].double(), x[..., 1::2].double()), x.shape[5] // 6
    pairs[..., : -2 * side] *= freqs[frames, None, None, None, : -2 * side]
    pairs[..., -2 * side : -side] *= freqs[: x.shape[2], None, None, -2 * side : -side]
    pairs[..., -side:] *= freqs[: x.shape[3], None, -side:]
    return torch.view_as_real(pairs).flatten(5).flatten(1, 3).transpose(1, 2).to(x.dtype)


def select(q: Tensor, k: Tensor, sparsity: float, config: dict[str, Any]) -> Tensor:
    """Light Forcing's mask: each block of queries picks past frames, and then blocks of keys."""
    block, frame = config["BLKK"], config["frame_seq"]
    queries, keys = (x.double().unflatten(2, (-1, block)).mean(3) for x in (q, k))
    scores = (queries @ keys.mT).unflatten(3, (-1, frame // block))
    past = (k.shape[2] - q.shape[2]) // frame
    if past > config["keep_frames"]:
        worth = scores[..., :past, :].mean(4)
        worth[..., : config["keep_sink"]] = worth[..., past - config["keep_near"] :] = torch.inf
        scores[..., :past, :][_rank(worth) >= config["keep_frames"]] = -torch.inf
    scores = scores.flatten(3)
    count = max(1, int((1 - sparsity) * scores.shape[3]))
    mask: Tensor = (_rank(scores) < count) & scores.isfinite()
    return mask.repeat_interleave(block, 2).repeat_interleave(block, 3)


def _rank(scores: Tensor) -> Tensor:
    return torch.argsort(torch.argsort(-scores))


class SelfAttention(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.num_heads, self.head_dim = config.heads, config.head_dim
        self.local_attn_size, self.sink_size = config.local_attn_size, config.sink_size
        self.long_video_gen, self.sparse_config = config.long_video_gen, config.sparse_config
        frames = 21 if config.local_attn_size == -1 else config.local_attn_size
        self.max_attention_size = frames * config.rows * config.columns
        dim = config.heads * config.head_dim
        self.q, self.k, self.v, self.o = (nn.Linear(dim, dim, bias=False) for _ in range(4))
        self.norm_q, self.norm_k = nn.RMSNorm(dim), nn.RMSNorm(dim)

    def forward(
        self,
        x: Tensor,
        seq_lens: Tensor | None,
        grid_sizes: Tensor,
        freqs: Tensor,
        block_mask: None,
        kv_cache: Any = None,
        current_start: int = 0,
    ) -> Tensor:
        frames, rows, columns = grid_sizes[0].tolist()
        shape = (-1, frames, rows, columns, self.num_heads, self.head_dim)
        q, k, v = self.norm_q(self.q(x)), self.norm_k(self.k(x)), self.v(x)
        first = current_start // (rows * columns)
        history = [] if kv_cache is None else kv_cache["frames"]
        history[first:] = zip(k.view(shape).unbind(1), v.view(shape).unbind(1), strict=True)

        seen = list(range(len(history)))
        sinks = self.sink_size if self.local_attn_size != -1 or self.long_video_gen else 0
        while len(seen) * rows * columns > self.max_attention_size:
            del seen[sinks]
        positions = list(range(len(seen))) if self.long_video_gen else seen
        k, v = (torch.stack(y, 1) for y in zip(*(history[i] for i in seen), strict=True))
        q, k = rotate(q.view(shape), positions[-frames:], freqs), rotate(k, positions, freqs)

        mask, config = None, self.sparse_config
        if "sparsity_list" in config and first > 0:
            mask = select(q, k, config["sparsity_list"][first // frames], config)
        out = nn.functional.scaled_dot_product_attention(
            q, k, v.flatten(1, 3).transpose(1, 2), mask, scale=config.get("softmax_scale")
        )
        projected: Tensor = self.o(out.transpose(1, 2).flatten(2))
        return projected


class Pipeline(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config, self.freqs = config, rotary_table(config.head_dim)
        self.blocks = nn.ModuleList(SelfAttention(config) for _ in range(config.layers))
        self.kv_cache1: Any = None

    @torch.no_grad()
    def inference(self, noise: Tensor) -> Tensor:
        """Turns [batch, frames, rows, columns, heads × head_dim] into a video of that shape."""
        if self.kv_cache1 is None:
            self._initialize_kv_cache()
        else:
            for entry in self.kv_cache1:
                entry["global_end_index"] = entry["local_end_index"] = torch.tensor([0])
        chunks, start = [], 0
        for chunk in noise.split(self.config.chunk_frames, dim=1):
            x = chunk
            for _ in range(PASSES):
                x = self.denoise((x + chunk) / 2, self.kv_cache1, start)
            chunks.append(x)
            start += chunk.shape[1:4].numel()
        return torch.cat(chunks, dim=1)

    def denoise(self, chunk: Tensor, kv_cache: Any, current_start: int) -> Tensor:
        x, freqs = chunk.flatten(1, 3), self.freqs.to(chunk.device)
        grid_sizes = torch.tensor([chunk.shape[1:4]] * len(chunk))
        for block, entry in zip(self.blocks, kv_cache, strict=True):
            out = block(x, None, grid_sizes, freqs, None, entry, current_start)
            x = (x + nn.functional.rms_norm(out, out.shape[2:])) / 2**0.5
        return x.view_as(chunk)

    def _initialize_kv_cache(self) -> None:
        self.kv_cache1 = [{"frames": []} for _ in self.blocks]
