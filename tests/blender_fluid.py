"""Runs inside Blender: what the scene scripts share."""

import bpy


def add_fluid_modifier(fluid_type):
    modifier = bpy.context.object.modifiers.new("Fluid", "FLUID")
    modifier.fluid_type = fluid_type
    return modifier
