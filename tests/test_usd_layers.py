"""USD stages that are composed from several files: each file counts in the cache key, and none is overwritten."""

import shutil

import numpy as np
import pytest

from vfx_stylize import stylize
from vfx_stylize.caches.cache import CacheContents
from vfx_stylize.caches.formats import merge_frames, open_cache, save_cache, write_cache
from vfx_stylize.errors import OutputError
from vfx_stylize.fields.points import Points
from vfx_stylize.pipeline.cache_keys import CacheKeys
from vfx_stylize.settings import Settings
from vfx_stylize.sources.shot_files import ShotFiles

CLIPS = 'def Points "a" (clips = {{dictionary default = {{string primPath = "/a"\n{}\n}}}}) {{point3f[] points\n}}'
STAGES = {
    "sublayer": "(subLayers = [@./parts/a.1.usda@])",
    "nested": "(subLayers = [@./parts/group.usda@])",
    "reference": 'def "a" (references = @./parts/a.1.usda@</a>) {}',
    "payload": 'def "a" (payload = @./parts/a.1.usda@</a>) {}',
    "clips": CLIPS.format("asset[] assetPaths = [@./parts/a.1.usda@]\ndouble2[] active = [(1, 0)]"),
    "template": CLIPS.format(
        'string templateAssetPath = "./parts/a.#.usda"\n'
        "double templateStartTime = 1\ndouble templateEndTime = 1\ndouble templateStride = 1"
    ),
}


def write_layer(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#usda 1.0\n{text}\n")
    return path


def write_part(directory, x):
    text = f'def Points "a" {{point3f[] points.timeSamples = {{1: [({x}, 0, 0)]}}\n}}'
    return write_layer(directory / "parts/a.1.usda", text)


def write_stage(directory, kind):
    write_part(directory, 1)
    write_layer(directory / "parts/group.usda", "(subLayers = [@./a.1.usda@])")
    return write_layer(directory / "shot.usda", STAGES[kind])


def hash_input(path):
    return CacheKeys(ShotFiles.from_pattern(path), Settings()).hash_inputs([1])


def hash_look(stage, setting="scene"):
    return CacheKeys(ShotFiles.from_pattern(__file__), Settings.from_mapping({setting: str(stage)})).look_hash


@pytest.mark.parametrize("compute_hash", [hash_input, hash_look, lambda path: hash_look(f"{path}:/a", "camera")])
@pytest.mark.parametrize("kind", STAGES)
def test_the_key_depends_on_each_layer_and_on_no_directory(kind, compute_hash, tmp_path):
    original = compute_hash(stage := write_stage(tmp_path / "first", kind))
    assert compute_hash(shutil.copytree(stage.parent, tmp_path / "copy") / stage.name) == original
    write_part(stage.parent, 2)
    assert compute_hash(stage) != original


def test_the_key_depends_on_a_dome_texture(tmp_path):
    stage = write_layer(tmp_path / "shot.usda", 'def DomeLight "sky" {asset inputs:texture:file = @./sky.exr@\n}')
    hashes = {hash_look(stage)}
    for content in (b"day", b"night"):
        (tmp_path / "sky.exr").write_bytes(content)
        hashes.add(hash_look(stage))
    assert len(hashes) == 3


def test_a_scene_may_load_the_result(tmp_path):
    original = hash_look(stage := write_layer(tmp_path / "shot.usda", "(subLayers = [@./look.usdc@])"))
    write_cache(tmp_path / "look.usdc", CacheContents(points=Points(np.ones((1, 3), np.float32)), provenance="{}"))
    assert hash_look(stage) == original


def test_a_changed_sublayer_is_read_while_an_earlier_cache_holds_it(tmp_path):
    caches = [open_cache(stage := write_stage(tmp_path, "sublayer"))]
    write_part(tmp_path, 2)
    caches.append(open_cache(stage))
    assert caches[1].read_points().positions.tolist() == [[2, 0, 0]]


@pytest.mark.parametrize("kind", ["nested", "clips"])
def test_a_layer_of_the_input_is_not_replaced(kind, tmp_path):
    stage, part = write_stage(tmp_path, kind), write_part(tmp_path, 1)
    original = part.read_bytes()
    with pytest.raises(OutputError, match="a layer of the input"):
        save_cache(open_cache(stage), part, {})
    with pytest.raises(OutputError, match="a layer of the input"):
        merge_frames(part, {1: stage}, stage, 24)
    assert part.read_bytes() == original


def test_a_layer_of_the_scene_is_not_replaced(tmp_path):
    stage, part = write_stage(tmp_path, "nested"), write_part(tmp_path, 1)
    write_cache(source := tmp_path / "in.usda", CacheContents(points=Points(np.ones((1, 3), np.float32))))
    original = part.read_bytes()
    with pytest.raises(OutputError, match="input"):
        stylize(source, part, style="swirls", scene=stage, overwrite=True)
    assert part.read_bytes() == original
