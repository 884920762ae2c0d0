"""Runs inside Blender: bakes a tiny smoke with Adaptive Domain and Noise, or renders caches before and after.

PYTHONPATH=. blender --background --python-use-system-env --python blender_scene.py -- bake|render|turntable DIRECTORY
"""

import sys
from pathlib import Path

import bpy
import numpy as np

from blender_fluid import add_fluid_modifier

FRAME_COUNT = 3
IMAGE_SIZE, TURNTABLE_IMAGE_SIZE = 64, 80
VIEW_WIDTH = 4


def add_object(name, data):
    added = bpy.data.objects.new(name, data)
    bpy.context.scene.collection.objects.link(added)
    return added


def bake_smoke(directory):
    bpy.ops.wm.read_factory_settings(use_empty=True)
    bpy.ops.mesh.primitive_uv_sphere_add(radius=0.8, location=(2.6, 0, 1.6))
    flow = add_fluid_modifier("FLOW").flow_settings
    flow.flow_behavior, flow.volume_density, flow.surface_distance, flow.temperature = "INFLOW", 1, 0.5, 5
    bpy.context.object.hide_render = True
    bpy.ops.mesh.primitive_cube_add(size=2, location=(2, 0, 2.5), rotation=(0, 0, 0.3))
    domain = bpy.context.object
    domain.name, domain.scale = "Domain", (2.5, 2, 2.5)
    bpy.context.view_layer.update()
    settings = add_fluid_modifier("DOMAIN").domain_settings
    settings.cache_directory, settings.cache_type = str(directory / "cache"), "ALL"
    settings.cache_frame_end, settings.resolution_max = FRAME_COUNT, 24
    settings.use_adaptive_domain, settings.adapt_margin, settings.use_noise, settings.noise_scale = True, 2, True, 2
    bpy.ops.fluid.bake_all()
    bpy.ops.wm.save_as_mainfile(filepath=str(directory / "scene.blend"))


def create_material(density_attribute, density=8):
    material = bpy.data.materials.new("smoke")
    material.use_nodes = True
    nodes = material.node_tree.nodes
    nodes.clear()
    shader = nodes.new("ShaderNodeVolumePrincipled")
    material.node_tree.links.new(shader.outputs[0], nodes.new("ShaderNodeOutputMaterial").inputs["Volume"])
    shader.inputs["Density"].default_value = density
    shader.inputs["Density Attribute"].default_value = density_attribute
    return material


def render_image(path, view_centre, size=IMAGE_SIZE):
    """Save (row, column, RGBA) pixels of an orthographic view along +y. Row 0 is the lowest."""
    scene = bpy.context.scene
    scene.render.engine, scene.render.film_transparent = "CYCLES", True
    scene.cycles.samples, scene.cycles.use_denoising, scene.cycles.use_adaptive_sampling = 12, False, False
    scene.render.resolution_x = scene.render.resolution_y = size
    scene.render.image_settings.file_format, scene.render.filepath = "OPEN_EXR", str(path.with_suffix(".exr"))
    sun = add_object("sun", bpy.data.lights.new("sun", "SUN"))
    sun.data.energy, sun.rotation_euler = 6, (1.0, 0, -0.7)
    scene.camera = add_object("camera", bpy.data.cameras.new("camera"))
    scene.camera.data.type, scene.camera.data.ortho_scale = "ORTHO", VIEW_WIDTH
    scene.camera.location, scene.camera.rotation_euler = (view_centre[0], -20, view_centre[1]), (np.pi / 2, 0, 0)
    bpy.ops.render.render(write_still=True)
    np.save(path, np.reshape(bpy.data.images.load(scene.render.filepath).pixels[:], (size, size, 4)))


def render_caches(directory):
    for name in ("cache", "look"):
        bpy.ops.wm.open_mainfile(filepath=str(directory / "scene.blend"))
        domain = bpy.data.objects["Domain"]
        domain.modifiers["Fluid"].domain_settings.cache_directory = str(directory / name)
        domain.data.materials.append(create_material("density"))
        bpy.context.scene.frame_set(FRAME_COUNT)
        render_image(directory / f"domain-{name}.npy", (2.5, 2))

        bpy.ops.wm.read_factory_settings(use_empty=True)
        volume = add_object("volume", bpy.data.volumes.new("volume"))
        volume.data.filepath = str(directory / name / "noise" / f"fluid_noise_{FRAME_COUNT:04d}.vdb")
        volume.data.materials.append(create_material("density_noise"))
        volume.scale = (0.6, 0.6, 0.6)
        render_image(directory / f"object-{name}.npy", (1.5, 1.5))


def render_turntable(directory):
    """Render each VDB file in `directory`, which has y up and is centred on the origin, from two sides."""
    for path in directory.glob("*.vdb"):
        for yaw in (0, 110):
            bpy.ops.wm.read_factory_settings(use_empty=True)
            bpy.context.scene.cycles.volume_bounces, bpy.context.scene.cycles.filter_width = 2, 1
            volume = add_object("volume", bpy.data.volumes.new("volume"))
            volume.data.filepath = str(path)
            volume.data.materials.append(create_material("density", 6))
            volume.rotation_euler = (np.pi / 2, 0, np.radians(yaw))
            render_image(directory / f"{path.stem}-{yaw}.npy", (0, 0), TURNTABLE_IMAGE_SIZE)


if __name__ == "__main__":
    action, directory_text = sys.argv[sys.argv.index("--") + 1 :]
    {"bake": bake_smoke, "render": render_caches, "turntable": render_turntable}[action](Path(directory_text))
