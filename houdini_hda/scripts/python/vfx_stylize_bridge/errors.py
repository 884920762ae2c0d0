"""The bridge's exception, and the translation of library messages for display on a node."""

import re

import hou


class BridgeError(Exception):
    """An error that the user can fix. Its message is shown on the node."""


def insert_parm_labels(node: hou.OpNode, text: str) -> str:
    """Return `text` with setting names and flags replaced by the labels of `node`'s parameters."""

    def get_label(match: re.Match[str]) -> str:
        parm = node.parm(match[1].replace("-", "_"))
        return parm.description() if parm else match[0]

    return re.sub(r"(?<![^\s(])--([a-z][a-z-]*)", get_label, re.sub(r"^([a-z_]+)(?=: )", get_label, text))
