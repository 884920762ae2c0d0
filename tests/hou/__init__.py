"""A mock of Houdini's `hou` module. It runs the assets from their files, and holds geometry in the library's types.

test_houdini_assets.py checks its public names against types-houdini. Names with an underscore are for the tests.
"""

from hou._basics import *  # noqa: F403
from hou._geometry import *  # noqa: F403
from hou._nodes import *  # noqa: F403
