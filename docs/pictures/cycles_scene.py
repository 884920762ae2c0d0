"""Runs inside Blender, and renders the VDB files of a JSON job as Volume objects. cycles.py writes the job."""

import json
import math
import sys
from pathlib import Path

import bpy
from mathutils import Vector

SAMPLE_COUNT, ALBEDO = 24, 0.7
BLACKBODY_KELVINS = 1900


def add_object(name, data):
    bpy.context.scene.collection.objects.link(added := bpy.data.objects.new(name, data))
    return added


def create_material(shader_name, density, peak):
    """`peak` is the source's highest value of the grid that emits."""
    material = bpy.data.materials.new(shader_name)
    material.use_nodes = True
    nodes, links = material.node_tree.nodes, material.node_tree.links
    nodes.clear()
    shader = nodes.new("ShaderNodeVolumePrincipled")
    links.new(shader.outputs[0], nodes.new("ShaderNodeOutputMaterial").inputs["Volume"])
    shader.inputs["Color"].default_value = (*[ALBEDO if shader_name == "smoke" else 0.1] * 3, 1)
    shader.inputs["Density"].default_value = density
    if shader_name == "blackbody":
        shader.inputs["Blackbody Intensity"].default_value = 1
        shader.inputs["Temperature"].default_value = BLACKBODY_KELVINS / peak
    elif shader_name == "ramp":
        flame, ramp = nodes.new("ShaderNodeAttribute"), nodes.new("ShaderNodeValToRGB")
        flame.attribute_name = "flame"
        ramp.color_ramp.elements[1].color = 1, 0.75, 0.3, 1
        ramp.color_ramp.elements.new(0.4).color = 0.5, 0.06, 0, 1
        links.new(flame.outputs["Fac"], ramp.inputs[0])
        links.new(ramp.outputs[0], shader.inputs["Emission Color"])
        shader.inputs["Emission Strength"].default_value = 2.5 / peak
    return material


def get_direction(yaw, height):
    return Vector((math.sin(math.radians(yaw)), -math.cos(math.radians(yaw)), height)).normalized()


def render_tile(tile):
    bpy.ops.wm.read_factory_settings(use_empty=True)
    scene = bpy.context.scene
    scene.render.engine, scene.view_settings.view_transform, scene.render.film_transparent = "CYCLES", "Standard", False
    scene.cycles.samples, scene.cycles.volume_bounces, scene.cycles.use_denoising = SAMPLE_COUNT, 4, False
    scene.render.resolution_x, scene.render.resolution_y = tile["size"]
    scene.world = bpy.data.worlds.new("sky")
    scene.world.color = [0.12 * (tile["shader"] == "smoke")] * 3
    scene.world.cycles_visibility.camera = False
    volume = add_object("volume", bpy.data.volumes.new("volume"))
    volume.data.filepath = tile["path"]
    volume.data.materials.append(create_material(tile["shader"], tile["density"], tile["peak"]))
    volume.rotation_euler.x = math.pi / 2 * (tile["up"] == "y")
    sun = add_object("sun", bpy.data.lights.new("sun", "SUN"))
    sun.data.energy = 9 * (tile["shader"] == "smoke")
    sun.rotation_euler = get_direction(tile["yaw"] + tile["sun_yaw"], 0.7).to_track_quat("Z", "Y").to_euler()
    scene.camera = add_object("camera", bpy.data.cameras.new("camera"))
    scene.camera.data.lens, scene.camera.data.clip_end = 100, 10 * tile["extent"]
    centre = volume.rotation_euler.to_matrix() @ Vector(tile["centre"])
    scene.camera.location = centre + 3.1 * tile["extent"] * get_direction(tile["yaw"], 0.1)
    scene.camera.rotation_euler = get_direction(tile["yaw"], 0.1).to_track_quat("Z", "Y").to_euler()
    scene.render.filepath = tile["output"]
    bpy.ops.render.render(write_still=True)


for each in json.loads(Path(sys.argv[-1]).read_text()):
    render_tile(each)
