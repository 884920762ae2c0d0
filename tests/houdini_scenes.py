"""Scene builders for the mock of `hou`. All tests share one worker process."""

import json
import sys
import time
from functools import cache

import hou
import numpy as np
import pytest
from hou._basics import reset_session, session
from hou._nodes import create_scene

import particle_fixtures
import volume_fixtures
from vfx_stylize import Volume

FAST_PARMS = {"style": "swirls", "use_steps": 1, "steps": 2, "cone": 0}


def start_session(directory):
    reset_session(directory)
    create_scene()
    return hou.node("/obj").createNode("geo")


@pytest.fixture
def geo(tmp_path, monkeypatch):
    """An empty Geometry object, in a scene whose $HIP contains characters special to shells and Houdini."""
    monkeypatch.setenv("VFX_STYLIZE_PYTHON", sys.executable)
    return start_session(tmp_path / "it's é & @home")


def create_source(geo, get_geometry):
    node = geo.createNode("null")
    node._source = cache(get_geometry)
    return node


def create_asset(geo, name, *inputs, **parms):
    node = geo.createNode(f"vfx_stylize::{name}::1.0")
    for index, item in enumerate(inputs):
        node.setInput(index, item if isinstance(item, hou.Node) else create_source(geo, item))
    node.setParms(parms)
    return node


def make_vdbs(grid_class="fog", **grids):
    geometry = hou.Geometry()
    for name, dense in grids.items():
        geometry._add_vdb(name, dense if isinstance(dense, Volume) else Volume.from_dense(dense), grid_class)
    return geometry


def make_smoke(frame):
    return make_vdbs(**volume_fixtures.make_shot(round(frame))[-1])


def make_half_mask(frame):
    """Named "density", as Houdini's nodes name their volumes, so that it collides with the first input's."""
    return make_vdbs(density=np.indices(volume_fixtures.SHAPE)[0] >= volume_fixtures.SHAPE[0] // 2)


def make_liquid(frame):
    geometry = hou.Geometry()
    rows = particle_fixtures.make_shot(particle_fixtures.make_slab((24, 16, 6)), round(frame))[-1]
    geometry._add_points(rows, {"top": rows["P"][:, 1] > 0})
    return geometry


def cook_geometry(node):
    geometry = node.geometry()
    assert not node.errors(), node.errors()[0]
    return geometry


def get_error(node):
    assert node.geometry() is None
    return node.errors()[0]


def press_button(node, button):
    node.parm(button).pressButton()
    return get_status(node)


def get_status(node):
    return node.parm("status").evalAsString()


def get_grid(geometry, name="density"):
    (prim,) = (prim for prim in geometry.prims() if prim.attribValue("name") == name)
    return prim._volume.to_dense(volume_fixtures.BOX)


def get_recorded_settings(geometry):
    """Return the settings in the geometry's provenance attribute."""
    return json.loads(geometry.attribValue("vfx_stylize"))["settings"]


def run_event_loop():
    while session.callbacks:
        time.sleep(0.02)
        for callback in list(session.callbacks):
            callback()
