"""The files that a USD stage is composed from, besides its root layer."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from pxr import Ar, Sdf, Tf, Usd, UsdLux

from vfx_stylize.caches.cache import PROVENANCE_KEY


def reload_changed_layers(stage: Any) -> None:
    """USD shares open layers within a process, so another stage may hold one whose file has since changed."""
    for layer in stage.GetUsedLayers():
        if not (layer.anonymous or layer.dirty):
            layer.Reload()


def list_stage_dependencies(stage: Any) -> set[Path]:
    """Return the real paths of the sublayers, references, payloads, value clips and dome textures that exist."""
    # Clip layers open on demand, so they are listed from the metadata instead.
    layers = stage.GetUsedLayers(includeClipLayers=False)
    names = [layer.realPath for layer in layers if layer != stage.GetRootLayer()]
    for prim in stage.Traverse(Usd.TraverseInstanceProxies()):
        names += [asset.resolvedPath for asset in _iter_prim_assets(prim) if asset]
    return {Path(os.path.realpath(Ar.SplitPackageRelativePathOuter(name)[0])) for name in names if name}


def list_file_dependencies(path: Path, skips_outputs: bool) -> set[Path]:
    stage = Usd.Stage.Open(str(path))
    reload_changed_layers(stage)
    return {each for each in list_stage_dependencies(stage) if not (skips_outputs and _has_provenance(each))}


def _has_provenance(path: Path) -> bool:
    with suppress(Tf.ErrorException):
        if Sdf.FileFormat.FindByExtension(str(path)):
            layer = Sdf.Layer.OpenAsAnonymous(str(path), metadataOnly=True)
            return bool(layer) and PROVENANCE_KEY in layer.customLayerData
    return False


def _iter_prim_assets(prim: Any) -> Iterator[Any]:
    if prim.HasAuthoredMetadata("clips"):
        api = Usd.ClipsAPI(prim)
        for name, clip_set in api.GetClips().items():
            yield from api.ComputeClipAssetPaths(name)
            yield clip_set.get("manifestAssetPath")
    if prim.IsA(UsdLux.DomeLight) or prim.IsA(UsdLux.DomeLight_1):
        for attribute in filter(None, map(prim.GetAttribute, ("inputs:texture:file", "texture:file"))):
            yield from map(attribute.Get, attribute.GetTimeSamples() or [Usd.TimeCode.Default()])
