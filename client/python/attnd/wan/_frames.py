"""Where a chunk's tokens lie in its frames: their rotary positions."""

from __future__ import annotations

from typing import NamedTuple

import torch


class Grid(NamedTuple):
    frames: int
    rows: int
    columns: int

    @staticmethod
    def of(grid_sizes: torch.Tensor, tokens: int) -> Grid:
        grid, *others = (Grid(*sizes) for sizes in grid_sizes.tolist())
        if any(other != grid for other in others) or grid.frames * grid.frame_tokens != tokens:
            raise ValueError(
                f"grid_sizes is {grid_sizes.tolist()}, but the videos of a batch must share one "
                f"grid, which holds the chunk's {tokens} tokens."
            )
        return grid

    @property
    def frame_tokens(self) -> int:
        return self.rows * self.columns

    def phases(self, freqs: torch.Tensor, first_frame: int) -> torch.Tensor:
        """Wan's rotary embedding of each token, as complex64 [tokens, 1, dim / 2].

        `freqs` has a row for each of 1,024 positions, which a long video outruns. So this takes
        only each channel's angle from it, in float64.
        """
        angles, device = freqs[1].angle().double(), freqs.device
        sides = len(angles) // 3
        first = (first_frame, 0, 0)
        axes = [torch.arange(x, x + n, device=device) for x, n in zip(first, self, strict=True)]
        frame, row, column = torch.cartesian_prod(*axes).unsqueeze(2).unbind(1)
        by_frame, by_row, by_column = angles.split([len(angles) - 2 * sides, sides, sides])
        turns = torch.cat([frame * by_frame, row * by_row, column * by_column], dim=1)
        return torch.polar(torch.ones_like(turns), turns).to(torch.complex64).unsqueeze(1)


def check_table(freqs: torch.Tensor) -> None:
    """`Grid.phases` reads one row of the table, which must therefore give all the others."""
    turns = torch.arange(len(freqs), device=freqs.device)[:, None] * freqs[1].angle().double()
    if (torch.polar(torch.ones_like(turns), turns) - freqs).abs().max() > 1e-2:
        raise NotImplementedError(
            "WanCache needs a rotary table whose angles grow evenly with the position, as Wan's "
            "do, but this model's `freqs` is another."
        )


def rotate(x: torch.Tensor, phases: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    pairs = torch.view_as_complex(x.float().contiguous().unflatten(3, (-1, 2)))
    return torch.view_as_real(pairs * phases).flatten(3).to(dtype)
