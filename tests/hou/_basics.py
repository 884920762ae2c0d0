"""Errors, enumerations, time, progress and the interface."""

from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
from scipy.spatial.transform import Rotation

__all__ = [
    *("Error", "GeometryPermissionError", "NodeError", "ObjectWasDeleted", "OperationFailed", "OperationInterrupted"),
    *("BoundingBox", "InterruptableOperation", "Matrix4", "attribData", "attribType", "primType", "severityType"),
    *("applicationVersionString", "fps", "frame", "frameToTime", "isUIAvailable", "setFrame", "ui", "undos"),
    *("Vector3", "hmath", "setSimulationEnabled", "setUpdateMode", "simulationEnabled", "updateMode"),
    *("updateModeSetting", "vdbData"),
]

session = SimpleNamespace()


def reset_session(directory):
    vars(session).update(frame=1, fps=24.0, change_count=0, has_ui=False)
    vars(session).update(update_mode=updateMode.AutoUpdate, is_simulation_enabled=True)
    vars(session).update(node_stack=[], callbacks=[], messages=[], progress=[])
    session.variables = {"HIP": str(directory), "HIPNAME": "shot", "FSTART": 1, "FEND": 3}
    session.is_esc_pressed = lambda name, fraction: False
    """Whether the user presses Esc at this `fraction` of the operation `name`."""


class Error(Exception):
    def instanceMessage(self):
        return str(self)


class OperationFailed(Error): ...


class OperationInterrupted(Error): ...


class GeometryPermissionError(Error): ...


class ObjectWasDeleted(Error): ...


class NodeError(Error): ...


class primType:
    Polygon, Volume, VDB = "Polygon", "Volume", "VDB"


class attribType:
    Point, Prim, Global = "Point", "Prim", "Global"


class attribData:
    Int, Float, String = "Int", "Float", "String"


class vdbData:
    Float, Vector3 = "Float", "Vector3"


class updateMode:
    AutoUpdate, OnMouseUp, Manual = "AutoUpdate", "OnMouseUp", "Manual"


class severityType:
    Message, Error = "Message", "Error"


class BoundingBox:
    def __init__(self, bbox_or_xmin, ymin, zmin, xmax, ymax, zmax):
        self._corners = np.array([[bbox_or_xmin, ymin, zmin], [xmax, ymax, zmax]], float)


class Matrix4:
    def __init__(self, values):
        self._rows = np.array(values, float).reshape(4, 4)

    def __mul__(self, matrix4_or_scalar):
        return Matrix4(self._rows @ matrix4_or_scalar._rows)

    def inverted(self):
        return Matrix4(np.linalg.inv(self._rows))

    def determinant(self):
        return float(np.linalg.det(self._rows))

    def asTuple(self):
        return tuple(self._rows.reshape(-1).tolist())


class Vector3:
    def __init__(self, x):
        self._values = tuple(map(float, x))

    def __getitem__(self, index):
        return self._values[index]

    def __mul__(self, scalar_or_matrix3_or_matrix4):
        return Vector3(((*self._values, 1) @ scalar_or_matrix3_or_matrix4._rows)[:3])


class hmath:
    @staticmethod
    def buildTransform(values_dict):
        rows, rotation = np.eye(4), Rotation.from_euler("xyz", values_dict["rotate"], degrees=True).as_matrix()
        rows[:3, :3], rows[3, :3] = np.diag(values_dict["scale"]) @ rotation.T, values_dict["translate"]
        return Matrix4(rows)


class InterruptableOperation:
    def __init__(self, operation_name, long_operation_name=None, open_interrupt_dialog=False):
        self._name = operation_name

    def __enter__(self):
        return self

    def __exit__(self, type, value, traceback):
        pass

    def updateProgress(self, percentage=-1.0):
        assert 0 <= percentage <= 1
        session.progress.append((self._name, percentage))
        if session.is_esc_pressed(self._name, percentage):
            raise OperationInterrupted("interrupted")


class ui:
    """Available only with `session.has_ui`, as hython has no UI."""

    @staticmethod
    def addEventLoopCallback(callback):
        assert session.has_ui
        session.callbacks.append(callback)

    @staticmethod
    def removeEventLoopCallback(callback):
        session.callbacks.remove(callback)

    @staticmethod
    def setStatusMessage(message, severity=severityType.Message):
        assert session.has_ui
        session.messages.append((message, severity))


class undos:
    @staticmethod
    def group(label):
        return nullcontext()


def applicationVersionString():
    return "mock"


def isUIAvailable():
    return session.has_ui


def updateModeSetting():
    return session.update_mode


def setUpdateMode(mode):
    session.update_mode = mode


def simulationEnabled():
    return session.is_simulation_enabled


def setSimulationEnabled(enabled):
    session.is_simulation_enabled = enabled


def frame():
    return float(session.frame)


def setFrame(frame):
    session.frame = frame


def fps():
    return session.fps


def frameToTime(frame):
    return (frame - 1) / session.fps
