"""Moving one cache of a shot as another cache's stylized surface moved."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from vfx_stylize.domains.domain import Domain
from vfx_stylize.fields.volume import Volume
from vfx_stylize.kernels.grid import Grid
from vfx_stylize.sources.particle_source import ParticleSource


@dataclass(frozen=True)
class TransferredOffsets:
    """It takes the place of a paint-over, so controls and colliders apply to it."""

    domain: Domain
    read_offsets: Callable[[int], Volume | None]
    """By frame number."""

    def compute_change(self, index: int) -> Tensor | None:
        """Return the (N, 3) world offsets of a frame's particles or cells."""
        domain, source = self.domain, self.domain.shot.source
        if (offsets := self.read_offsets(source.numbers[index])) is None:
            return None
        grid = Grid.from_volume(offsets, domain.device)
        if not isinstance(source, ParticleSource):
            return domain.load_frame(index).cells.sample_grid(grid)
        return grid.sample(torch.from_numpy(grid.world_to_index(source.read_frame(index).positions)).to(domain.device))

    def evict_before(self, index: int) -> None:
        """It caches nothing."""
