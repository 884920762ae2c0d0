"""Runs inside Blender: bakes a dam break's mesh, or renders the tiles of tiles.json. liquid.py starts it.

blender --background --python liquid_scene.py -- bake|render DIRECTORY
"""

import json
import sys
from pathlib import Path

import bpy
from mathutils import Vector

RESOLUTION, FRAME_COUNT = 64, 22
SAMPLE_COUNTS = {"water": 48, "opaque": 16}
LIGHTS = {"water": ((-0.5, 6, 5), 7, 1300), "opaque": ((7, 4, 3.6), 1, 1500)}
"""Location, size and power. Water shows its relief in the reflection of a wide light."""


def add_box(name, location, scale, fluid_type):
    bpy.ops.mesh.primitive_cube_add(size=2, location=location)
    box = bpy.context.object
    box.name, box.scale = name, scale
    bpy.ops.object.transform_apply(location=False, rotation=False, scale=True)
    modifier = box.modifiers.new("Fluid", "FLUID")
    modifier.fluid_type = fluid_type
    return modifier


def bake_liquid(directory):
    bpy.ops.wm.read_factory_settings(use_empty=True)
    for location, scale in (((-1.1, 0, 0.5), (0.4, 0.85, 0.5)), ((0, 0, 0.2), (1.5, 0.85, 0.2))):
        flow = add_box("Flow", location, scale, "FLOW").flow_settings
        flow.flow_type, flow.flow_behavior, bpy.context.object.hide_render = "LIQUID", "GEOMETRY", True
    settings = add_box("Domain", (0, 0, 0.7), (1.5, 0.85, 0.7), "DOMAIN").domain_settings
    settings.domain_type, settings.resolution_max, settings.use_mesh = "LIQUID", RESOLUTION, True
    settings.cache_directory, settings.cache_type = str(directory / "cache"), "ALL"
    settings.cache_frame_end = FRAME_COUNT
    if not bpy.context.object.particle_systems:
        settings.use_flip_particles = True
    bpy.ops.fluid.bake_all()
    bpy.ops.wm.save_as_mainfile(filepath=str(directory / "scene.blend"))


def create_material(colour, **inputs):
    material = bpy.data.materials.new("material")
    material.use_nodes = True
    for name, value in {"Base Color": (*colour, 1), **inputs}.items():
        material.node_tree.nodes["Principled BSDF"].inputs[name].default_value = value
    return material


def add_aimed_object(name, data, location, target=(0, 0, 0.2)):
    bpy.context.scene.collection.objects.link(added := bpy.data.objects.new(name, data))
    added.location = location
    added.rotation_euler = (Vector(location) - Vector(target)).to_track_quat("Z", "Y").to_euler()
    return added


def render_tile(directory, tile):
    """The fluid domain itself loads the mesh from the cache directory `tile["cache"]`."""
    bpy.ops.wm.open_mainfile(filepath=str(directory / "scene.blend"))
    scene, domain = bpy.context.scene, bpy.data.objects["Domain"]
    domain.modifiers["Fluid"].domain_settings.cache_directory = str(directory / tile["cache"])
    for polygon in domain.data.polygons:
        polygon.use_smooth = True
    for system in domain.particle_systems:
        system.settings.render_type = "NONE"
    water = create_material((0.55, 0.85, 1), Transmission=1, Roughness=0, IOR=1.33)
    domain.data.materials.append(water if tile["material"] == "water" else create_material((0.7, 0.3, 0.12)))
    bpy.ops.mesh.primitive_plane_add(size=40, location=(0, 0, -0.02))
    bpy.context.object.data.materials.append(create_material((0.08, 0.09, 0.1), Specular=0, Roughness=1))
    scene.world = bpy.data.worlds.new("sky")
    scene.world.color = 0.2, 0.22, 0.25
    location, size, energy = LIGHTS[tile["material"]]
    light = add_aimed_object("light", bpy.data.lights.new("light", "AREA"), location)
    light.data.size, light.data.energy = size, energy
    scene.camera = add_aimed_object("camera", bpy.data.cameras.new("camera"), (2.2, -4, 3.3))
    scene.camera.data.lens = 52
    scene.render.engine, scene.view_settings.view_transform = "CYCLES", "Standard"
    scene.cycles.samples, scene.cycles.use_denoising = SAMPLE_COUNTS[tile["material"]], False
    scene.cycles.caustics_reflective = scene.cycles.caustics_refractive = False
    scene.cycles.filter_width = 1.2
    scene.render.resolution_x, scene.render.resolution_y = tile["size"]
    scene.render.filepath = tile["output"]
    scene.frame_set(tile["frame"])
    bpy.ops.render.render(write_still=True)


action, work_directory = sys.argv[-2], Path(sys.argv[-1])
if action == "bake":
    bake_liquid(work_directory)
else:
    for each in json.loads((work_directory / "tiles.json").read_text()):
        render_tile(work_directory, each)
