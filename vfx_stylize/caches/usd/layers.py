"""Opening a private copy of a USD layer, and exporting it to another directory."""

import os
import textwrap
from collections.abc import Collection
from pathlib import Path
from typing import Any

from pxr import Sdf, Tf, Usd, UsdUtils

from vfx_stylize.caches.cache import PROVENANCE_KEY
from vfx_stylize.caches.guards import write_atomically
from vfx_stylize.errors import CacheError


def open_layer(path: Path) -> tuple[Any, set[str]]:
    """Return a private copy of the layer, as USD shares open layers, and the asset paths that were made absolute."""
    try:
        layer = Sdf.Layer.OpenAsAnonymous(str(path))
    except Tf.ErrorException as error:
        raise ValueError(describe_usd_error(error)) from error
    if not layer:
        raise CacheError(path, "USD cannot open it under this name", "End its name with .usd")
    relative_assets = set()

    def make_absolute(asset: str) -> str:
        resolved = path.absolute().parent / asset
        if asset.startswith(("./", "../")) or (asset and not Path(asset).is_absolute() and resolved.exists()):
            relative_assets.add(asset := os.path.normpath(resolved))
        return asset

    UsdUtils.ModifyAssetPaths(layer, make_absolute)
    return layer, relative_assets


def open_stage(layer: Any) -> Any:
    stage = Usd.Stage.Open(layer)
    # Rows of two samples need not be the same particles, so samples are never interpolated.
    stage.SetInterpolationType(Usd.InterpolationTypeHeld)
    return stage


def describe_usd_error(error: Any) -> str:
    """Return the first message of a `Tf.ErrorException`, which has a syntax error's line, without USD's source."""
    try:
        return textwrap.shorten(error.args[0].commentary.partition(" at '")[0], 300)
    except UnicodeDecodeError:
        return "its text is not UTF-8"


def has_same_prims(path: Path, other: Path) -> bool:
    """Return whether two layers are equal apart from their units and up axis."""
    try:
        layers = [Sdf.Layer.OpenAsAnonymous(str(each)) for each in (path, other)]
    except Tf.ErrorException:
        return False
    if not all(layers):
        return False
    for layer in layers:
        layer.pseudoRoot.ClearInfo("metersPerUnit")
        layer.pseudoRoot.ClearInfo("upAxis")
    return bool(layers[0].ExportToString() == layers[1].ExportToString())


def export_layer(path: Path, layer: Any, provenance: str | None, relative_assets: Collection[str] = ()) -> None:
    """`relative_assets` become relative to `path`. No stage may have `layer` open, as it would try to load them."""
    UsdUtils.ModifyAssetPaths(
        layer, lambda asset: _make_relative_asset_path(path.parent, asset) if asset in relative_assets else asset
    )
    if provenance is not None:
        layer.customLayerData = {**layer.customLayerData, PROVENANCE_KEY: provenance}
    with write_atomically(path) as partial_path:
        # USD recognises its extensions only in lower case.
        exported = partial_path.with_suffix(partial_path.suffix.lower())
        try:
            if not layer.Export(str(exported)):
                raise OSError("Sdf.Layer.Export returned False")
            exported.replace(partial_path)
        except Tf.ErrorException as error:
            raise OSError(error.args[0].commentary.strip()) from error


def _make_relative_asset_path(directory: Path, asset: str) -> str:
    relative = Path(os.path.relpath(asset, directory)).as_posix()
    return relative if relative.startswith("../") else f"./{relative}"
