import numpy as np
import pytest
from scipy import ndimage

import vfx_stylize
from surface_fixtures import LOOK, make_torus, measure_sphere, read_distances, write_bobj, write_level_sets
from vfx_stylize import CacheError, OutputError, SettingsError, stylize
from vfx_stylize.caches.formats import open_cache

CENTRE, RADIUS = (26, 24, 24), 17
DIRECTIONS = np.random.default_rng(0).normal(size=(2000, 3)).astype("f4")
DIRECTIONS /= np.linalg.norm(DIRECTIONS, axis=1, keepdims=True)
FOAM = np.float32(CENTRE) + DIRECTIONS * np.float32([RADIUS] * 1900 + [RADIUS + 7] * 100)[:, None]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("solved")
    write_level_sets(directory / "in.1.vdb", surface=measure_sphere(CENTRE, RADIUS))
    vfx_stylize.write(directory / "foam.1.bgeo", {"P": FOAM})
    stylize(directory / "in.#.vdb", directory / "solved.#.vdb", save_edits=True, **LOOK)
    return directory


def test_foam_stays_on_the_surface_and_follows_a_new_solve(directory, tmp_path):
    solved, results = str(tmp_path / "solved.#.vdb"), []
    for strength in (1, 1.6):
        stylize(directory / "in.#.vdb", solved, save_edits=True, strength=strength, **LOOK)
        stylize(directory / "foam.#.bgeo", tmp_path / "out.#.bgeo", edit_from=solved)
        results.append(positions := vfx_stylize.read(tmp_path / "out.1.bgeo")["P"])
        distances = read_distances(tmp_path / "solved.1.vdb")
        before, after = (abs(ndimage.map_coordinates(distances, p[:1900].T, order=1)) for p in (FOAM, positions))
        assert after.mean() < 0.1 < 0.25 < before.mean()
        np.testing.assert_array_equal(positions[1900:], FOAM[1900:])
    assert not np.array_equal(*results)


def test_edits_of_a_replaced_solve_are_refused(directory, tmp_path):
    solved = str(tmp_path / "solved.#.vdb")
    stylize(directory / "in.#.vdb", solved, save_edits=True, **LOOK)
    stylize(directory / "in.#.vdb", solved, strength=0, **LOOK)
    with pytest.raises(CacheError, match=r"solved.1.vdb.edit: it is left from another run"):
        stylize(directory / "foam.#.bgeo", tmp_path / "out.#.bgeo", edit_from=solved)


def test_a_level_set_follows_another(directory):
    stylize(directory / "in.#.vdb", directory / "copy.#.vdb", edit_from=str(directory / "solved.#.vdb"))
    source, solved, copy = (read_distances(directory / f"{name}.1.vdb") for name in ("in", "solved", "copy"))
    assert abs(copy - solved).mean() < 0.4 * abs(source - solved).mean()


def test_particles_follow_a_mesh(tmp_path):
    positions, normals, quads = make_torus()
    source = write_bobj(tmp_path / "in.bobj.gz", positions, normals, np.vstack([quads[:, :3], quads[:, [0, 2, 3]]]))
    stylize(source, tmp_path / "out.bobj.gz", save_edits=True, **LOOK)
    expected = open_cache(tmp_path / "out.bobj.gz").read_points().positions
    actual = stylize({"P": positions}, edit_from=str(tmp_path / "out.bobj.gz"))["P"]
    assert abs(actual - expected).mean() < 0.4 * abs(positions - expected).mean()


def test_unusable_requests_are_refused_before_any_write(directory, tmp_path):
    foam, output, solved = directory / "foam.#.bgeo", tmp_path / "out.#.bgeo", str(directory / "solved.#.vdb")
    with pytest.raises(CacheError, match=r"no such edit.*--save-edits"):
        stylize(foam, output, edit_from=str(directory / "in.#.vdb"))
    with pytest.raises(SettingsError, match="the look comes from --edit-from"):
        stylize(foam, output, edit_from=solved, style="swirls")
    with pytest.raises(SettingsError, match="is smoke"):
        stylize(np.ones((9, 9, 9), "f4"), edit_from=solved)
    with pytest.raises(OutputError, match="overwrite the input"):
        stylize(directory / "in.#.vdb", solved, edit_from=solved)
    assert not list(tmp_path.glob("out*"))
