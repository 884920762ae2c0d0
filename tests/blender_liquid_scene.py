"""Runs inside Blender: bakes a tiny liquid's particles, or loads them into the domain and meshes them.

PYTHONPATH=. blender --background --python-use-system-env --python blender_liquid_scene.py -- ACTION DIRECTORY
"""

import sys
from pathlib import Path

import bpy
import numpy as np

from blender_fluid import add_fluid_modifier

FRAME_COUNT = 3


def bake_liquid(directory, has_speed_vectors=False):
    bpy.ops.wm.read_factory_settings(use_empty=True)
    bpy.ops.mesh.primitive_cube_add(size=1.1, location=(1.6, 0, 2.1))
    flow = add_fluid_modifier("FLOW").flow_settings
    flow.flow_type, flow.flow_behavior = "LIQUID", "GEOMETRY"
    bpy.ops.mesh.primitive_cube_add(size=2, location=(2, 0, 2.5))
    bpy.context.object.name = "Domain"
    settings = add_fluid_modifier("DOMAIN").domain_settings
    settings.domain_type, settings.resolution_max, settings.use_mesh = "LIQUID", 20, True
    settings.cache_directory, settings.cache_frame_end = str(directory / "cache"), FRAME_COUNT
    settings.cache_type, settings.cache_resumable = "MODULAR", True
    if not bpy.context.object.particle_systems:
        settings.use_flip_particles = True
    if has_speed_vectors:
        settings.cache_data_format, settings.use_speed_vectors = "UNI", True
    bpy.ops.fluid.bake_data()
    bpy.ops.wm.save_as_mainfile(filepath=str(directory / "scene.blend"))


def bake_speed_vectors(directory):
    bake_liquid(directory, has_speed_vectors=True)
    bpy.ops.fluid.bake_mesh()
    bpy.ops.wm.save_as_mainfile(filepath=str(directory / "meshed.blend"))


def load_caches(directory):
    """Save the last frame's particles and mesh vertices, in world space."""
    for name in ("cache", "look"):
        bpy.ops.wm.open_mainfile(filepath=str(directory / "scene.blend"))
        domain = bpy.data.objects["Domain"]
        domain.modifiers["Fluid"].domain_settings.cache_directory = str(directory / name)
        bpy.ops.fluid.bake_mesh()
        bpy.context.scene.frame_set(FRAME_COUNT)
        evaluated = domain.evaluated_get(bpy.context.evaluated_depsgraph_get())
        particles = [particle.location[:] for particle in evaluated.particle_systems[0].particles]
        vertices = [(evaluated.matrix_world @ vertex.co)[:] for vertex in evaluated.data.vertices]
        np.savez(directory / f"{name}.npz", particles=particles, vertices=vertices)


def load_stylized_mesh(directory):
    bpy.ops.wm.open_mainfile(filepath=str(directory / "meshed.blend"))
    domain = bpy.data.objects["Domain"]
    domain.modifiers["Fluid"].domain_settings.cache_directory = str(directory / "relief")
    bpy.context.scene.frame_set(FRAME_COUNT)
    evaluated = domain.evaluated_get(bpy.context.evaluated_depsgraph_get())
    vertices = [(evaluated.matrix_world @ vertex.co)[:] for vertex in evaluated.data.vertices]
    velocities = [each.vector[:] for each in evaluated.data.attributes["velocity"].data]
    np.savez(directory / "relief.npz", vertices=vertices, velocities=velocities)


if __name__ == "__main__":
    action, directory_text = sys.argv[sys.argv.index("--") + 1 :]
    actions = {
        "bake": bake_liquid,
        "load": load_caches,
        "bake-mesh": bake_speed_vectors,
        "load-mesh": load_stylized_mesh,
    }
    actions[action](Path(directory_text))
