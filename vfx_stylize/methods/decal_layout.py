"""Covers a frame's surface with decals, from those of the keyframes that its edit was advected from."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from vfx_stylize.decals.layout import DecalPlacer, Decals
from vfx_stylize.decals.motifs import DECAL_RADIUS_FRACTION, RADIUS_PIXELS
from vfx_stylize.decals.surface import Surface, Vectors
from vfx_stylize.fields.volume import BRICK_SIZE
from vfx_stylize.kernels.cells import Cells
from vfx_stylize.kernels.decals import DecalArrays, DecalProjection, project_decals
from vfx_stylize.kernels.grid import recentre_bricks
from vfx_stylize.methods.edit import DecalSource
from vfx_stylize.methods.frame import DeviceFrame
from vfx_stylize.methods.views import MAX_DIRECTED_CONE
from vfx_stylize.notation import Curve
from vfx_stylize.render.camera import CameraRig
from vfx_stylize.resolved_settings import ResolvedSettings

MAX_DEPTH = 1.0
"""In decal radii."""
ABSENCE_COST, VARIANT_COST = 1.0, 0.35
CANDIDATE_COUNT = 14
CAMERA_LEAN = 1.5
"""With a camera, the length of the vector toward it that is added to each decal's unit normal."""


@dataclass(frozen=True, eq=False)
class DecalCover:
    """One frame's decals."""

    cells: Cells
    surface: Surface
    radius: float
    angle_radians: float
    inherited_decals: Decals
    """Those that the next keyframe starts from."""
    visible_decals: Decals
    """Those, and the next anchor's."""

    def project_image(self, shape: Sequence[int], motif_centres: Vectors) -> DecalProjection:
        """Each decal shows the part of an image of `shape` that is around one of the (N, 2) `motif_centres`."""
        cells, decals, surface, to_tensor = (
            self.cells,
            self.visible_decals,
            self.surface,
            self.cells.positions.new_tensor,
        )
        centres = (decals.centres - cells.world_from_index[:3, 3]) / self.radius
        bricks = (recentre_bricks(cells.brick_coordinates, cells.world_from_voxel)[0] + 0.5) * BRICK_SIZE - 0.5
        ranks = list(range(1, min(CANDIDATE_COUNT, len(decals)) + 1))
        candidates = KDTree(centres).query(bricks @ cells.world_from_index[:3, :3].T / self.radius, ranks)[1]
        cosine, sine = math.cos(self.angle_radians), math.sin(self.angle_radians)
        matrices = np.zeros((len(decals), 3, 3))
        matrices[:, :2, :2] = RADIUS_PIXELS * np.array([[sine, -cosine], [cosine, sine]])
        matrices[:, :2, 2] = motif_centres[(decals.variants * len(motif_centres)).astype(int)]
        arrays = DecalArrays(
            centres=to_tensor(centres),
            axes=to_tensor(decals.axes),
            costs=to_tensor(ABSENCE_COST * (1 - decals.presence) + VARIANT_COST * decals.variants),
            image_from_decal=to_tensor(matrices),
            candidates=torch.from_numpy(candidates).to(cells.positions.device, torch.int32),
        )
        return project_decals(cells, surface.cell_normals, surface.occupancy, arrays, shape, self.radius, MAX_DEPTH)


@dataclass(frozen=True)
class DecalLayout:
    """How a shot's decals are sized and oriented."""

    rig: CameraRig
    style_size: Curve
    angle: Curve
    follows_flow: bool
    cone: float
    seed: int

    @classmethod
    def from_settings(cls, settings: ResolvedSettings, rig: CameraRig, style_size: Curve) -> Self:
        objective, solver = settings.objective, settings.solver
        return cls(rig, style_size, objective.angle, objective.follows_flow, solver.cone, solver.seed)

    def get_radius(self, frame_number: int) -> float:
        return DECAL_RADIUS_FRACTION * self.style_size.evaluate(frame_number)

    def cover_smoke(self, frame: DeviceFrame, sources: Sequence[DecalSource]) -> DecalCover | None:
        if not frame.density.any():
            return None
        surface = Surface.from_density(frame.density_field, self.get_radius(frame.number))
        return self.cover_surface(frame, surface, sources)

    def cover_surface(
        self, frame: DeviceFrame, surface: Surface, sources: Sequence[DecalSource], tilt: float = 0
    ) -> DecalCover | None:
        """Return None if `surface` has no samples. Up axes lean away from the camera by the slope `tilt`."""

        def sample_vectors(values: Tensor) -> Vectors:
            return values[surface.sample_indices].double().cpu().numpy()

        if not len(surface.positions):
            return None
        axes, radius = self.rig.get_cameras(frame.number, frame.density_field)[0].axes, self.get_radius(frame.number)
        uprights = np.broadcast_to(axes[1] - tilt * axes[2], surface.positions.shape)
        if self.follows_flow and frame.velocity is not None:
            uprights = sample_vectors(frame.velocity)
        lean = CAMERA_LEAN * max(1 - self.cone / MAX_DIRECTED_CONE, 0) / self.rig.viewpoint_count
        placer = DecalPlacer(surface, radius, uprights, lean * axes[2], self.seed)
        decals = placer.place_decals([(each, sample_vectors(path), weight) for each, path, weight in sources])
        return DecalCover(frame.cells, surface, radius, math.radians(self.angle.evaluate(frame.number)), *decals)
