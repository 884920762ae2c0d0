"""What nodes take from the scene: lights, the second input, other nodes' results, and the update mode."""

import json

import hou
import numpy as np
import pytest

import surface_fixtures
import volume_fixtures
from houdini_scenes import (  # noqa: F401
    FAST_PARMS,
    cook_geometry,
    create_asset,
    create_source,
    geo,
    get_error,
    get_recorded_settings,
    get_status,
    make_half_mask,
    make_liquid,
    make_smoke,
    make_vdbs,
    press_button,
)
from vfx_stylize import Settings
from vfx_stylize.notation import parse_light, parse_transform
from vfx_stylize_bridge.cache import export_input
from vfx_stylize_bridge.errors import BridgeError
from vfx_stylize_bridge.shot import Shot

ONES = np.ones((2, 2, 2))


def prepare_options(node):
    """Return the keywords that a save would pass to the library."""
    shot = Shot(node)
    return shot.build_request(shot.frames).prepare_call(shot.export_directory, shot.output, export_input(shot)).options


def create_object(node_type, **parms):
    node = hou.node("/obj").createNode(node_type)
    node.setParms(parms)
    return node


def make_points(*positions):
    geometry = hou.Geometry()
    geometry.createPoints(positions)
    return geometry


def test_lights_match_the_analytic_values(geo):
    """The object is doubled and turned so that its +z is the world's +x. Its points' mean centre is (0, 2, 0).

    That is (0, 4, 0) in the world, 2 below the point light, whose power is 8 / 2 ** 2. The distant light shines along
    the world's -x with a power of 1.5 * 2, and the environment has 4 * 1.25. The powers sum to 10.
    """
    geo.setParms({"r": (0, 90, 0), "scale": 2})
    lights = [
        create_object("hlight::2.0", t=(0, 6, 0), light_intensity=8),
        create_object("hlight::2.0", light_type="distant", r=(0, 90, 0), light_exposure=1, light_color=(1.5, 0.75, 0)),
        create_object("envlight", light_intensity=1.25),
        create_object("hlight::2.0", light_type="sun", light_enable=0),
        create_object("hlight::2.0", light_type="sun", light_intensity=0),
    ]
    paths = " ".join(light.path() for light in lights)
    node = create_asset(geo, "stylize_particles", lambda frame: make_points((0, frame, 0)), lights=paths)
    options = prepare_options(node)
    expected = [((0, 0, -1), 0.3, (1, 0.5, 0)), ((0, -1, 0), 0.2, (1, 1, 1))]
    assert (list(map(parse_light, options["light_direction"])), options["sky"]) == (expected, 0.5)

    # The scale and then the rotation take the centre to (-4, 0, 0), and it is moved to 1 beside the light.
    node.setParms({"lights": lights[0].path(), "light_direction": 1, "sky": 2, "transform_scale": (1, 2, 1)})
    node.setParms({"transform_rotate": (0, 0, 90), "transform_translate": (5, 3, 0)})
    options = prepare_options(node)
    assert (options["light_direction"][0], len(options["light_direction"]), options["sky"]) == ("1,0,0:1:1,1,1", 2, 2)
    assert np.array(parse_transform(options["transform"])) @ (0, 2, 0, 1) == pytest.approx((1, 3, 0, 1))


def test_unusable_and_animated_lights_are_reported(geo):
    node = create_asset(geo, "stylize_volume", make_smoke, style="swirls", lights=create_object("cam").path())
    assert "is not a Light" in get_error(node)
    node.setParms({"lights": "/obj/gone"})
    assert "Lights: there is no node" in get_error(node)
    node.setParms({"lights": create_object("hlight::2.0", t=("$F", 0, 0)).path(), "preview": 0})
    node.setParms({"transform_translate": ("$F", 0, 0)})
    cook_geometry(node)
    assert node.warnings()[-1].startswith("Transform, Lights cannot be animated")


def test_usd_scene_replaces_the_camera_the_view_and_the_lights(geo):
    parms = {"camera": create_object("cam").path(), "lights": create_object("envlight").path()}
    options = prepare_options(create_asset(geo, "stylize_particles", make_liquid, scene="/shot.usd:/cam", **parms))
    assert (options["scene"], {"camera", "light_direction", "sky"} & set(options)) == ("/shot.usd:/cam", set())


def test_lop_import_camera_needs_no_window_or_focal_units(geo):
    node = create_asset(geo, "stylize_volume", camera=create_object("lopimportcam", focal=35).path())
    ((key,),) = (camera["keys"] for camera in Shot(node).build_request([1]).cameras["cameras"])
    assert (key["focal"], "window_size" in key) == (35, False)


def make_masks_and_collider(frame):
    """The collider appears in the last frame."""
    geometry = make_vdbs(density=ONES, heat=ONES, collisionvel=np.ones((2, 2, 2, 3)), **{"vel.x": ONES})
    if frame == 3:
        geometry.merge(make_vdbs("level set", surface=ONES))
    return geometry


@pytest.mark.parametrize(
    ("parms", "masks", "collider"),
    [
        ({}, ("input2", "input2_heat"), "input2_surface"),
        ({"mask": "input2:0..2", "collider": "/a.vdb"}, ("input2:0..2", "input2_heat"), "/a.vdb"),
        ({"mask": "input2_surface"}, ("input2_surface", "input2", "input2_heat"), None),
        (
            {"style_for": 1, "style_for_mask1": "input2", "style_for_picture1": "cells"},
            ("input2_heat",),
            "input2_surface",
        ),
        ({"secondinput": "mask", "masks": 2, "masks_item2": "/m.$F4.vdb:a"}, ("input2", "/m.%04d.vdb:a"), None),
        ({"secondinput": "collider"}, (), "input2"),
        ({"secondinput": "named", "mask": "P.y", "masks": 1, "masks_item1": "heat"}, ("P.y", "heat"), None),
    ],
)
def test_second_input_gives_masks_and_a_collider(geo, parms, masks, collider):
    node = create_asset(geo, "stylize_volume", make_smoke, make_masks_and_collider, **parms)
    settings = Settings(**prepare_options(node))
    assert (settings.mask, settings.collider) == (masks, collider)


def test_ambiguous_or_missing_surfaces_are_refused(geo):
    def make_two_sdfs(frame):
        return make_vdbs("level set", a=ONES, b=ONES)

    for node, message in (
        (create_asset(geo, "stylize_volume", make_smoke, make_two_sdfs), "VDB Combine"),
        (create_asset(geo, "stylize_surface", make_two_sdfs), "level sets a, b. Pick one with Grid"),
        (create_asset(geo, "stylize_surface", make_smoke), "no level set and no polygons"),
        (create_asset(geo, "stylize_surface", make_liquid, filetype=".vdb"), "Save it as bgeo.sc"),
        (create_asset(geo, "stylize_particles", make_liquid, edit_from_node=geo.path()), "not another Stylize Surface"),
    ):
        with pytest.raises(BridgeError, match=message):
            prepare_options(node)


def test_draft_is_lit_by_the_scene_and_obeys_both_masks_and_the_collider(geo):
    x, y, z = np.indices(volume_fixtures.SHAPE)
    middle_y = volume_fixtures.SHAPE[1] // 2

    def make_second_input(frame):
        geometry = make_half_mask(frame)
        geometry.merge(make_vdbs(top=y >= middle_y))
        geometry.merge(make_vdbs("level set", wall=volume_fixtures.SHAPE[2] - 4.5 - z))
        return geometry

    light = create_object("hlight::2.0", light_type="distant", r=(-90, 0, 0))
    node = create_asset(geo, "stylize_volume", make_smoke, make_second_input, **FAST_PARMS, lights=light.path())
    result = cook_geometry(node)
    settings = get_recorded_settings(result)
    assert (settings["light_direction"], settings["collider"]) == (["0,-1,0:1:1,1,1"], "input2_wall")
    density, _ = result.prims()
    change = np.abs(density._volume.to_dense(volume_fixtures.BOX) - volume_fixtures.make_density())
    is_masked_out = (x < volume_fixtures.SHAPE[0] // 2 - 2) | (y < middle_y - 2)
    assert change[~is_masked_out].max() > 0.1 > change[is_masked_out].max()


def test_level_set_is_stylized_followed_by_foam_and_applied_as_a_job(geo):
    centre, radius = np.array([32, 24, 24]), 12
    distances = surface_fixtures.measure_sphere(centre, radius)

    def make_surface(frame):
        """The smoke beside it must not be selected."""
        geometry = make_vdbs("level set", surface=surface_fixtures.make_level_set(distances))
        geometry.merge(make_vdbs(density=ONES))
        return geometry

    def read_distances(node):
        return cook_geometry(node).prims()[0]._volume.to_dense(surface_fixtures.BOX)

    surface = create_asset(geo, "stylize_surface", make_surface, style="swirls", trange="off")
    assert surface.parm("grid").menuItems() == ("surface",)
    assert press_button(surface, "execute") == "Current: frame 1"
    is_near = np.abs(distances) < 1
    assert np.abs(read_distances(surface) - distances)[is_near].max() > 0.3

    directions = np.random.default_rng(0).normal(size=(500, 3))
    positions = centre + radius * directions / np.linalg.norm(directions, axis=1, keepdims=True)
    foam = create_asset(geo, "stylize_particles", lambda frame: make_points(*positions), edit_from_node=surface.path())
    assert np.abs(cook_geometry(foam)._rows["P"] - positions).max() > 0.3

    applied = create_asset(geo, "apply_style", surface, trange="off", preview=0, use_strength=1, strength=0)
    assert press_button(applied, "farm").startswith("Unfinished")
    assert "apply" in json.dumps(json.loads((Shot(applied).export_directory / "job.json").read_text())["steps"])
    press_button(applied, "tops")
    (last,) = (node for node in geo.node(f"{applied.name()}_tops").children() if getattr(node, "_displayed", False))
    last.cookWorkItems(block=True)
    applied.setParms({"loadfromdisk": 1})
    assert get_status(applied) == "Current: frame 1"
    np.testing.assert_allclose(read_distances(applied)[is_near], distances[is_near], atol=0.02)


@pytest.mark.parametrize("update_mode", [hou.updateMode.Manual, hou.updateMode.OnMouseUp])
def test_buttons_cook_in_any_update_mode_and_restore_it(geo, update_mode):
    source, camera = create_source(geo, make_smoke), create_object("cam", t=("$F", 16, 100))
    source._is_simulation = True
    node = create_asset(geo, "stylize_volume", source, **FAST_PARMS, camera=camera.path(), preview=0)
    cook_geometry(node)
    hou.setUpdateMode(update_mode)
    hou.setSimulationEnabled(False)
    assert press_button(node, "farm") == "Unfinished: 0 of 3 frames are saved"
    directory = Shot(node).export_directory
    for frame in (1, 2, 3):
        exported = volume_fixtures.read_density(directory / f"input.{frame:04d}.vdb")
        np.testing.assert_array_equal(exported, volume_fixtures.make_density(frame - 1))
    (track,) = json.loads((directory / "camera.json").read_text())["cameras"]
    assert [key["transform"][12] for key in track["keys"]] == [1, 2, 3]
    for frame in (1, 2, 3):
        Shot(node).output.get_path(frame).touch()
    suffix = " (Manual update mode: camera not compared)" * (update_mode == hou.updateMode.Manual)
    assert get_status(node) == f"Current: frame 1 to 3{suffix}"

    node.setParms({"style": ""})
    press_button(node, "execute")
    assert node.errors() == ("Pick a Style first.",)
    assert (hou.updateModeSetting(), hou.simulationEnabled()) == (update_mode, False)


def test_farm_parameters_reach_the_job(geo):
    node = create_asset(geo, "stylize_volume", make_smoke, **FAST_PARMS, preview=0, scheduler="tractor", dirmaps=1)
    node.setParms({"tags": "fx night", "use_priority": 1, "priority": 77, "memory": 12.5})
    node.setParms({"dirmaps_from1": "/here", "dirmaps_to1": "/there", "dirmaps_zone1": "NFS"})
    press_button(node, "farm")
    text = (Shot(node).export_directory / "job.alf").read_text()
    assert [word for word in ("night", "-priority 77", "12.5", "/there") if word not in text] == []
