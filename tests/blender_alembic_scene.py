"""Runs in Blender's `bpy` module, which has Alembic: exports a scene, or loads archives.

python blender_alembic_scene.py export|load DIRECTORY
"""

import pickle
import sys
from pathlib import Path

import bpy
import numpy as np

FRAMES, FPS = (1001, 1002), 25


def add_object(name, data):
    added = bpy.data.objects.new(name, data)
    bpy.context.scene.collection.objects.link(added)
    return added


def animate(target, name, values):
    for frame, value in zip(FRAMES, values, strict=True):
        setattr(target, name, value)
        target.keyframe_insert(name, frame=frame)


def export_scene(directory):
    """Write a camera and a deforming torus as shot.abc, and their state in Blender as shot.pickle."""
    scene = bpy.context.scene
    scene.frame_start, scene.frame_end = FRAMES
    scene.render.resolution_x, scene.render.resolution_y = 850, 1000
    camera = add_object("camera", bpy.data.cameras.new("lens"))
    camera.data.shift_x, camera.data.shift_y, camera.rotation_euler = 0.1, -0.05, (1.3, 0.1, 0.2)
    animate(camera, "location", [(1, -9, 2), (2, -9, 3)])
    animate(camera.data, "lens", [35, 40])
    bpy.ops.mesh.primitive_torus_add(major_segments=72, minor_segments=28, minor_radius=0.4, rotation=(0.5, 0, 0))
    torus = bpy.context.object
    torus.data.shade_smooth()
    torus.data.normals_split_custom_set_from_vertices([vertex.normal[:] for vertex in torus.data.vertices])
    animate(torus, "location", [(1, 0, 0), (1, 0, 0.02)])
    animate(torus.modifiers.new("twist", "SIMPLE_DEFORM"), "angle", [0, 0.03])
    bpy.ops.wm.alembic_export(filepath=str(directory / "shot.abc"))
    (directory / "exported.pickle").write_bytes(pickle.dumps(describe_frames()))


def describe_object(each):
    matrix, data = np.array(each.matrix_world), each.data
    if each.type == "CAMERA":
        corners = np.array(data.view_frame(scene=bpy.context.scene))
        return {"matrix": matrix.tolist(), "tangents": (corners[:, :2] / -corners[:, 2:]).tolist()}
    values = {}
    for attribute in data.attributes:
        if attribute.name[0] != "." and len(attribute.data):
            member = next(name for name in ("vector", "color", "value") if hasattr(attribute.data[0], name))
            values[attribute.name] = np.array([getattr(item, member) for item in attribute.data]).tolist()
    values["position"] = (np.reshape(values.get("position", []), (-1, 3)) @ matrix[:3, :3].T + matrix[:3, 3]).tolist()
    if each.type == "MESH":
        values["polygons"] = [polygon.vertices[:] for polygon in data.polygons]
        values["corner_normals"] = [(each.matrix_world.to_3x3() @ item.vector)[:] for item in data.corner_normals]
    return values


def describe_frames():
    """Return the attributes of each frame's objects, by their type."""
    frames = {}
    for frame in FRAMES:
        bpy.context.scene.frame_set(frame)
        objects = [each.evaluated_get(bpy.context.evaluated_depsgraph_get()) for each in bpy.data.objects]
        frames[frame] = {each.type: describe_object(each) for each in objects if each.type != "EMPTY"}
    return frames


def reset_scene():
    bpy.ops.wm.read_factory_settings(use_empty=True)
    bpy.context.scene.render.fps = FPS


def load_archives(directory):
    archives = {}
    for path in directory.glob("*.abc"):
        reset_scene()
        bpy.ops.wm.alembic_import(filepath=str(path), as_background_job=False)
        archives[path.stem] = describe_frames()
    (directory / "loaded.pickle").write_bytes(pickle.dumps(archives))


if __name__ == "__main__":
    reset_scene()
    {"export": export_scene, "load": load_archives}[sys.argv[1]](Path(sys.argv[2]))
