"""The assets' callbacks. This package runs in Houdini's Python (3.10 to 3.13) and imports only `hou` and the stdlib.

Saved scenes and assets call these four functions by name, so they must not be renamed.
"""

from vfx_stylize_bridge.buttons import press
from vfx_stylize_bridge.cache import status
from vfx_stylize_bridge.cooking import cook
from vfx_stylize_bridge.menus import menu

__all__ = ["cook", "menu", "press", "status"]
