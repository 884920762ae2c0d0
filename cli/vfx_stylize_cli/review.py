"""The inspection commands: `report`, `doctor` and `info`."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

import click

import vfx_stylize
from vfx_stylize.settings import VIEW_SETTINGS
from vfx_stylize_cli.display import add_progress_flags, join_lines, show_progress
from vfx_stylize_cli.options import (
    GroupedCommand,
    add_overwrite_flag,
    add_render_quality_flag,
    add_setting_flags,
    drop_unset,
)

_FAILED_CHECK_EXIT_CODE = 4
"""The same code as a run that raises MachineError."""
_STATE_COLOURS = {"ok": "green", "absent": None, "warning": "yellow", "failed": "red"}
_MAX_LISTED_GAPS = 20
_UP_EVIDENCE = {
    "file": "from the file",
    "producer": "the producer's default",
    "velocity": "as the velocity rises along it",
    "motion": "as the smoke rises along it",
    "heat": "as the smoke lies along it from its heat",
    "none": "assumed",
}


@click.command(cls=GroupedCommand)
@click.argument("source", metavar="INPUT")
@click.argument("stylized", metavar="OUTPUT")
@click.option("--output", required=True, metavar="FILE", help="The .html page to write.")
@click.option("--size", type=int, metavar="PIXELS", help="The longer side of each image.  [default: 720]")
@add_render_quality_flag
@add_overwrite_flag
@add_progress_flags
@add_setting_flags(["frames", "style", *VIEW_SETTINGS, "device", "threads", "weights"])
def report(source: str, stylized: str, output: str, **flags: Any) -> None:
    """Write one web page that plays INPUT beside OUTPUT, and plots each frame's style, flicker, mass and time.

    The style and the view default to those that OUTPUT was made with.
    """
    with show_progress("Reporting") as callbacks:
        vfx_stylize.report(source, stylized, output=output, **callbacks, **drop_unset(flags))


@click.command()
@click.option("--warm", is_flag=True, help="Compile every kernel into the cache, as for a farm's image.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@add_setting_flags(["device", "weights"])
def doctor(as_json: bool, **flags: Any) -> None:
    """Check this machine's libraries, device, weights and kernels. It downloads nothing, and fails if a run would."""
    checks = vfx_stylize.doctor(**drop_unset(flags))
    passed = all(check.state != "failed" for check in checks)
    if as_json:
        click.echo(json.dumps({"ok": passed, "checks": list(map(asdict, checks))}, indent=2))
    else:
        for check in checks:
            state = click.style(f"{check.state:9}", fg=_STATE_COLOURS[check.state])
            remedy = f"\n{'':29}{check.remedy}." if check.remedy else ""
            click.echo(f"{state}{check.name:20}{join_lines(check.found)}{remedy}")
    click.get_current_context().exit(0 if passed else _FAILED_CHECK_EXIT_CODE)


@click.command()
@click.argument("source", metavar="INPUT")
@click.option("--frame", type=int, help="The frame to inspect. By default the first.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def info(source: str, frame: int | None, as_json: bool) -> None:
    """List INPUT's frames, gaps, grids, attributes and bounds."""
    cache_info = vfx_stylize.info(source, frame=frame)
    click.echo(json.dumps(cache_info, indent=2) if as_json else "\n".join(_iter_info_lines(cache_info)))


def _iter_info_lines(cache_info: Mapping[str, Any]) -> Iterator[str]:
    frames = cache_info["frames"]
    if frames["count"] > 1:
        step = f" in steps of {frames['step']}" if frames["step"] != 1 else ""
        missing = frames["missing"]
        gaps = ", ".join(map(str, missing[:_MAX_LISTED_GAPS])) + (", ..." if missing[_MAX_LISTED_GAPS:] else "")
        yield f"Frames {frames['first']} to {frames['last']}{step}, {f'missing {gaps}' if gaps else 'no gaps'}"
    if frames.get("skips_subframes"):
        yield "The directory also has subframes, which $FF or ####.## includes"
    up_axis = f", {cache_info['up_axis']} up" if cache_info["up_axis"] else ""
    yield f"{cache_info['file']}: {cache_info['format']}{up_axis}"
    # The points of a VDB are listed below, unless they cannot be read.
    has_vdb_points = cache_info["points"] and cache_info["format"].startswith("VDB")
    if grids := [grid for grid in cache_info["grids"] if not (has_vdb_points and grid["value_type"] == "ptdataidx32")]:
        header = ("Grid", "Type", "Class", "Voxels", "Voxel size", "Bounds", "")
        yield from _iter_table_lines([header, *map(_format_grid_row, grids)])
    if points := cache_info["points"]:
        bounds = _format_bounds(points["world_box"])
        yield f"{points['count']:,} points  {bounds}  {_format_read_only_reason(points)}".rstrip()
        attributes = [(item["name"], item["value_type"], str(item["size"])) for item in points["attributes"]]
        yield from _iter_table_lines([("Attribute", "Type", "Size"), *attributes])
        if points["groups"]:
            yield f"Groups: {', '.join(points['groups'])}"
    if inferred := cache_info["inferred"]:
        yield "Inferred"
        yield from _iter_table_lines(_format_inferred_rows(inferred))
        yield from inferred["notices"]
    if provenance := cache_info["record"]:
        settings = ", ".join(f"{name}={value}" for name, value in provenance["settings"].items())
        yield f"Made by vfx-stylize {provenance.get('version')} with {settings}"


def _format_inferred_rows(inferred: Mapping[str, Any]) -> list[tuple[str, ...]]:
    velocity = f"{', '.join(inferred['velocity'])}, with an expected scale of {inferred['velocity_scale']:.3g}"
    rows: list[tuple[str, ...]] = [
        ("Producer", inferred["producer"] or "unknown"),
        (inferred["kind"].title(), inferred["grid"] or "(unnamed)"),
        ("Velocity", velocity if inferred["velocity"] else "none, so motion is estimated"),
        ("Companions", ", ".join(inferred["companions"]) or "none"),
        ("Up axis", f"{inferred['up']}, {_UP_EVIDENCE[inferred['up_evidence']]}"),
    ]
    if path := inferred["domain_config"]:
        rows.append(("World bounds", f"{_format_bounds(inferred['world_box']) or 'empty'}, from {path}"))
    return rows


def _format_grid_row(grid: Mapping[str, Any]) -> tuple[str, ...]:
    count = "" if grid["voxel_count"] is None else f"{grid['voxel_count']:,}"
    sizes = [f"{side:.4g}" for side in grid["voxel_size"] or ()]
    size = sizes[0] if len(set(sizes)) == 1 else " x ".join(sizes)
    name, bounds = grid["name"] or "(unnamed)", _format_bounds(grid["world_box"])
    return name, grid["value_type"], grid["grid_class"], count, size, bounds, _format_read_only_reason(grid)


def _format_bounds(box: Any) -> str:
    return " to ".join("({:.4g}, {:.4g}, {:.4g})".format(*corner) for corner in box or ())


def _format_read_only_reason(item: Mapping[str, Any]) -> str:
    return f"passes through: {item['refusal']}" if item["refusal"] else ""


def _iter_table_lines(rows: list[tuple[str, ...]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  " + "  ".join(map(str.ljust, row, widths, strict=True)).rstrip()
