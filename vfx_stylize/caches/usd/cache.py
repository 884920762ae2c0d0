"""The particle prims of a USD file, read at one time code and concatenated."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pxr import Sdf, UsdGeom

from vfx_stylize.caches.cache import PROVENANCE_KEY, CacheContents
from vfx_stylize.caches.conversion import reject_added_grids
from vfx_stylize.caches.guards import translate_encode_errors, translate_read_errors
from vfx_stylize.caches.scene_cache import SceneCache
from vfx_stylize.caches.usd.dependencies import list_stage_dependencies, reload_changed_layers
from vfx_stylize.caches.usd.layers import export_layer, open_layer, open_stage
from vfx_stylize.caches.usd.prims import PointsPrim, find_particle_paths, open_particle_prim
from vfx_stylize.caches.usd.samples import SampleExtractor, get_start_time
from vfx_stylize.errors import CacheError
from vfx_stylize.fields.points import POSITION, Points, StringAttribute
from vfx_stylize.fields.volume import Volume


class UsdCache(SceneCache):
    """`time` is by default the stage's start, or else the earliest sample. Each save edits a copy of the layer."""

    format = "USD"

    def __init__(self, path: Path, time: float | None = None) -> None:
        self.path = path
        with translate_read_errors(path):
            self._stage = stage = open_stage(open_layer(path)[0])
            reload_changed_layers(stage)
            self.referenced_paths = list_stage_dependencies(stage)
            self._extractor, self._part_paths = SampleExtractor(path, stage), find_particle_paths(stage)
            if not self._part_paths:
                if any(prim.GetTypeName() == "Volume" for prim in stage.Traverse()):
                    remedy = "Name the .vdb files that it refers to as the input, and give this stage as --scene"
                    raise CacheError(path, "it has no Points prim, and its Volume prims hold no voxels", remedy)
                cause = "it has no Points, PointInstancer or Mesh prim"
                raise CacheError(path, cause, "Export the particles as one of those, outside any instance")
            self._mesh_paths = find_particle_paths(stage, prefers_meshes=True)
            self.time = get_start_time(stage) if time is None else time
            self.sample_times = self._collect_sample_times()
            self.up_axis = "z" if UsdGeom.GetStageUpAxis(stage) == "Z" else "y"
            has_unit = UsdGeom.StageHasAuthoredMetersPerUnit(stage)
            self._meters_per_unit = UsdGeom.GetStageMetersPerUnit(stage) if has_unit else 1
            self.provenance = stage.GetRootLayer().customLayerData.get(PROVENANCE_KEY)
            self._prim_count = sum(bool(prim.GetTypeName()) for prim in stage.Traverse())

    def list_unconvertible_data(self) -> list[str]:
        has_instances = self._stage.GetPrimAtPath(self._part_paths[0]).IsA(UsdGeom.PointInstancer)
        other_count = self._prim_count - len(self._part_paths)
        return [
            "the hierarchy, its metadata, and primvars that are not per point",
            *(["the meshes' polygons"] if len(self.read_triangles()) else []),
            *(["the instances' orientations and non-uniform scales"] if has_instances else []),
            *([f"{other_count:,} other prims"] if other_count else []),
            *([f"its unit of {self._meters_per_unit:g} m (nothing is scaled)"] if self._meters_per_unit != 1 else []),
            *self._describe_dropped_samples(),
        ]

    def save(
        self, path: Path, volumes: Mapping[int, Volume], provenance: str | None = None, added: Mapping[str, Volume] = {}
    ) -> None:
        reject_added_grids(path, "USD", added)
        with translate_read_errors(self.path):
            layer, relative_assets = (
                self._extractor.extract_layer(self.time) if self._is_isolated else open_layer(self.path)
            )
            self._write_edits(open_stage(layer))
        export_layer(path, layer, provenance, relative_assets)

    def _write_edits(self, stage: Any) -> None:
        for prim, name, values in self._iter_part_edits(self._open_parts(stage)):
            prim.write_attribute(name, values)
        # Where the source relies on USD's fallbacks, stating them keeps the two aligned in every importer.
        UsdGeom.SetStageUpAxis(stage, UsdGeom.GetStageUpAxis(stage))
        UsdGeom.SetStageMetersPerUnit(stage, UsdGeom.GetStageMetersPerUnit(stage))

    def _open_parts(self, stage: Any = None) -> list[PointsPrim]:
        stage = stage or self._stage
        return [open_particle_prim(stage, path, self.time, is_sampled=self._is_isolated) for path in self._part_paths]


def write_usd(path: Path, contents: CacheContents) -> None:
    points = Points(np.zeros((0, 3), np.float32)) if contents.points is None else contents.points
    with translate_encode_errors(path):
        stage = open_stage(layer := Sdf.Layer.CreateAnonymous())
        UsdGeom.SetStageUpAxis(stage, (contents.up_axis or "y").upper())
        UsdGeom.SetStageMetersPerUnit(stage, UsdGeom.LinearUnits.meters)
        stage.SetDefaultPrim(UsdGeom.Points.Define(stage, "/points").GetPrim())
        PointsPrim(stage.GetDefaultPrim(), 0).write_attribute(POSITION, points.positions)
        prim = PointsPrim(stage.GetDefaultPrim(), 0)
        columns: dict[str, NDArray[Any] | StringAttribute] = {**points.attributes, **points.string_attributes}
        for name, values in columns.items():
            prim.write_attribute(name, values)
        for name, members in points.groups.items():
            prim.write_group(name, members)
        del stage, prim
    export_layer(path, layer, contents.provenance)
