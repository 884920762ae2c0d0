"""Argument types and specs that several public functions share."""

import os
from collections.abc import Callable

from vfx_stylize.progress import Progress
from vfx_stylize.setting_spec import Spec

type PathLike = str | os.PathLike[str]
type OnProgress = Callable[[Progress], None] | None
type OnNotice = Callable[[str], None] | None

SIZE_SPEC = Spec(int, "", "", low=16, high=2048)
