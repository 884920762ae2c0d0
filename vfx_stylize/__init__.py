"""Stylize smoke, particles or a surface from an image. Importing the package loads neither PyTorch nor Warp."""

from vfx_stylize.api.jobs import farm, plan, plan_apply, plan_training, plan_wedge, run_task, status
from vfx_stylize.api.review import Check, doctor, report
from vfx_stylize.api.stylizing import (
    apply,
    builtin_patterns,
    builtin_styles,
    check_output,
    convert,
    draw,
    export_styles,
    fetch_weights,
    info,
    preview,
    read,
    stylize,
    wedge,
    write,
)
from vfx_stylize.api.training import builtin_models, train
from vfx_stylize.caches.atomic import atomic_path
from vfx_stylize.caches.frame import Frame
from vfx_stylize.errors import (
    CacheError,
    Cancelled,
    DiskError,
    MachineError,
    OutputError,
    SettingsError,
    StyleError,
    StylizeError,
)
from vfx_stylize.fields.volume import Volume
from vfx_stylize.jobs.job import Job, Stage, decode_arguments, decoded, encoded
from vfx_stylize.plugins import add_format, add_loss, add_renderer
from vfx_stylize.progress import Cancellation, Progress, Report, Status
from vfx_stylize.settings import Settings, read_settings

__all__ = [
    "CacheError",
    "Cancellation",
    "Cancelled",
    "Check",
    "DiskError",
    "Frame",
    "Job",
    "MachineError",
    "OutputError",
    "Progress",
    "Report",
    "Settings",
    "SettingsError",
    "Stage",
    "Status",
    "StyleError",
    "StylizeError",
    "Volume",
    "add_format",
    "add_loss",
    "add_renderer",
    "apply",
    "atomic_path",
    "builtin_models",
    "builtin_patterns",
    "builtin_styles",
    "check_output",
    "convert",
    "decode_arguments",
    "decoded",
    "doctor",
    "draw",
    "encoded",
    "export_styles",
    "farm",
    "fetch_weights",
    "info",
    "plan",
    "plan_apply",
    "plan_training",
    "plan_wedge",
    "preview",
    "read",
    "read_settings",
    "report",
    "run_task",
    "status",
    "stylize",
    "train",
    "wedge",
    "write",
]
