"""OpenVDB as the reference reader of the VDBs that we write, and the reference writer of those that we read.

It is installed in another interpreter, which runs this file.
"""

import os
import pickle
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np

OPENVDB_PYTHON = os.environ.get("OPENVDB_PYTHON", str(Path(__file__).parents[1] / ".openvdb/bin/python"))


def run_openvdb(script, directory):
    """Run `script` in `directory`, with `vdb` and `np` imported."""
    _run_interpreter(["-c", f"import numpy as np, openvdb as vdb\n{script}"], directory)


def read_with_openvdb(*paths, names=None, probes=None):
    """Return, for each file, its grids as OpenVDB reads them (only those in `names`, if given), sorted by name.

    A grid has `name`, `metadata`, `voxel_count`, `index_box` and, where the binding exposes its voxels,
    `background`, `world_from_index` and `values`, a dense array of its active box. With `probes`, which holds one
    (N, 3) array of brick origins for each file, `values` is (N, 8, 8, 8[, 3]) and `masks` has the active states.
    """
    with tempfile.TemporaryDirectory() as directory:
        request = [str(Path(path).absolute()) for path in paths], names, probes and [p.tolist() for p in probes]
        Path(directory, "request").write_bytes(pickle.dumps(request))
        _run_interpreter([__file__], directory)
        return pickle.loads(Path(directory, "response").read_bytes())


def require_openvdb():
    """Return the path of OpenVDB's interpreter. If it is missing, skip the calling test, or fail it when CI=true."""
    from conftest import require_executable  # not at module level: OpenVDB's interpreter cannot import it

    return require_executable("OpenVDB", OPENVDB_PYTHON, "Run `make setup` with micromamba, or set OPENVDB_PYTHON")


def _run_interpreter(arguments, directory):
    command = [require_openvdb(), "-I", *arguments]
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert "unsupported VDB" not in result.stderr


def _inspect_file(vdb, path, names, probes):
    # readAll aborts the interpreter on the file metadata of some Blender caches.
    grid_names = [grid.name for grid in vdb.readAllGridMetadata(path)]
    unique_names = [
        n if n and grid_names.count(n) == 1 else f"{n}[{grid_names[:i].count(n)}]" for i, n in enumerate(grid_names)
    ]
    selected = [u for u, name in zip(unique_names, grid_names, strict=True) if names is None or name in names]
    return [_inspect_grid(vdb, vdb.read(path, name), probes) for name in selected]


def _inspect_grid(vdb, grid, probes):
    count = grid.activeVoxelCount()
    box = grid.evalActiveVoxelBoundingBox() if count else None
    result = SimpleNamespace(
        name=grid.name, metadata=dict(grid.metadata), voxel_count=count, index_box=box, values=None
    )
    if not isinstance(grid, vdb.FloatGrid | vdb.Vec3SGrid):
        return result
    result.background, result.world_from_index = grid.background, np.eye(4)
    result.world_from_index[:3, 3] = grid.transform.indexToWorld((0, 0, 0))
    for axis, step in enumerate(np.eye(3).tolist()):
        result.world_from_index[:3, axis] = grid.transform.indexToWorld(step) - result.world_from_index[:3, 3]
    components = (3,) if isinstance(grid, vdb.Vec3SGrid) else ()
    if probes is None:
        result.values = np.zeros((*(grid.evalActiveVoxelDim() if count else (0, 0, 0)), *components), np.float32)
        if count:
            grid.copyToArray(result.values, box[0])
        return result
    accessor, offsets = grid.getConstAccessor(), np.array(list(np.ndindex(8, 8, 8)))
    samples = [accessor.probeValue(voxel) for origin in probes for voxel in (offsets + origin).tolist()]
    result.values = np.array([value for value, _ in samples], np.float32).reshape(-1, 8, 8, 8, *components)
    result.masks = np.array([state for _, state in samples], bool).reshape(-1, 8, 8, 8)
    return result


if __name__ == "__main__":
    import openvdb

    files, selected_names, all_probes = pickle.loads(Path("request").read_bytes())
    pairs = zip(files, all_probes or [None] * len(files), strict=True)
    Path("response").write_bytes(pickle.dumps([_inspect_file(openvdb, f, selected_names, p) for f, p in pairs]))
