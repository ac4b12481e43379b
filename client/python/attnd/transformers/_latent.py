"""DeepSeek's and Kimi's attention, over a cache that holds only their latents.

Such a layer caches a latent and a rotated key for each token, and expands them with `kv_b_proj`
into every head's key and value. That is linear, so the expansion can move to the other side: its
key half goes into the queries, and its value half is applied to the results. All heads then attend
over one head, whose key is the latent and the rotated key, and whose value is the latent.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Linear, Module

from attnd.transformers._refusal import refuse
from attnd.transformers._store import leave_note, take_note

Expand = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def has_latents(module: Module) -> bool:
    return all(hasattr(module, name) for name in ("expand_kv", "kv_b_proj", "qk_nope_head_dim"))


def keep_latents(
    module: Module, expand: Expand, latents: Tensor, rotated: Tensor
) -> tuple[Tensor, Tensor]:
    """Stands in for `expand_kv`. It expands nothing that is on its way to a latent layer."""
    if (note := take_note()) is None:
        return expand(latents, rotated)
    keeps = note.keys is latents and note.values is rotated
    given = latents, rotated
    latents, rotated = note.new or given
    if keeps:
        note.store.check_user(module)
        keeps = note.store.keeps_latents(
            note.layer, lambda: _can_absorb(module, expand, latents, rotated)
        )
    if not keeps:
        leave_note(note)
        return expand(*given)
    device = latents.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else latents.dtype
    keys = torch.cat([latents.to(dtype), rotated.to(dtype)], 3)
    note = note._replace(keys=keys, values=keys[..., : latents.shape[3]], is_latent=True)
    leave_note(note := note.with_stand_ins() if note.new else note)
    return note.keys, note.values


class Expansion(NamedTuple):
    """The two halves of `kv_b_proj`, each as [heads, dim, latent dim]."""

    keys: Tensor
    values: Tensor

    @staticmethod
    def of(module: Any, latents: Tensor) -> Expansion:
        projection, rank = module.kv_b_proj, latents.shape[3]
        if has_hooks(projection):
            refuse(
                "a hook that was put on `kv_b_proj` after the cache was filled",
                "Call the cache's reset().",
            )
        if type(projection) is Linear and "forward" not in vars(projection):
            weight = projection.weight
        else:  # It is quantised, adapted or offloaded.
            weight = projection(torch.eye(rank, dtype=latents.dtype, device=latents.device)).T
        dims = [module.qk_nope_head_dim, module.v_head_dim]
        return Expansion(*weight.unflatten(0, (-1, sum(dims))).split(dims, 1))

    def absorb(self, query: Tensor) -> Tensor:
        """Takes and gives [rows, heads, tokens, dim]."""
        plain, rotated = query.tensor_split([self.keys.shape[1]], 3)
        absorbed = torch.einsum("rhtd,hdl->rthl", plain, self.keys)
        return torch.cat([absorbed, rotated.transpose(1, 2).to(absorbed.dtype)], 3).transpose(1, 2)

    def expand(self, out: Tensor) -> Tensor:
        """Takes and gives [rows, tokens, heads, dim]."""
        return torch.einsum("rthl,hdl->rthd", out, self.values)


def has_hooks(projection: Module) -> bool:
    return any(x._forward_hooks or x._forward_pre_hooks for x in projection.modules())


def _can_absorb(module: Any, expand: Expand, latents: Tensor, rotated: Tensor) -> bool:
    """Whether the module's own expansion of a made-up token is the one that `Expansion` knows."""
    projection = module.kv_b_proj
    has_bias = any(getattr(x, "bias", None) is not None for x in projection.modules())
    if has_bias or has_hooks(projection):
        return False
    latents, rotated = (  # As large as real ones get, so that any saturation shows.
        (4 * torch.arange(x.shape[3], device=x.device).cos()).to(x.dtype).expand_as(x)
        for x in (latents, rotated)
    )
    keys, values = (x[0, :, 0] for x in expand(latents, rotated))
    # A model in 16 bits may round the projection's input to 8, and one in 32 to TF32.
    tolerance = 0.05 if values.itemsize == 2 else 0.002
    plain, weighted = ((x.float() * latents[0, 0, 0]).sum(2) for x in Expansion.of(module, latents))
    want = torch.cat([keys, values], 1).float()
    got = torch.cat([plain, rotated[0, 0, 0].expand(len(plain), -1), weighted], 1)
    return got.shape == want.shape and bool((got - want).norm() <= tolerance * want.norm())
