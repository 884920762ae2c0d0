"""The CUDA branches of every method, renderer and loss, on the emulated device."""

from contextlib import contextmanager
from functools import cache
from itertools import cycle, pairwise
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw

import particle_fixtures
import surface_fixtures
import vfx_stylize
import volume_fixtures
from emulated_cuda import emulate_cuda
from vfx_stylize import Settings, Volume, plugins
from vfx_stylize.caches.formats import open_cache
from vfx_stylize.caches.vdb import write_vdb
from vfx_stylize.domains.volumes import VolumeDomain
from vfx_stylize.kernels import project
from vfx_stylize.kernels.cells import Cells
from vfx_stylize.kernels.device import use_device
from vfx_stylize.kernels.grid import Grid, get_shared_grid
from vfx_stylize.kernels.resample import upsample_volume
from vfx_stylize.kernels.stencil import smooth_values
from vfx_stylize.losses import feature_network, pattern, prompt
from vfx_stylize.methods.views import ViewStage, upsample_image
from vfx_stylize.review import doctor
from vfx_stylize.sources.model_file import ModelFile

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the other tests use the real CUDA device")

LOOK = {"style": "swirls", "steps": 2, "style_size": 24}
DRAFT = LOOK | {"quality": "draft"}
UNLIT = DRAFT | {"renderer": "unlit"}
LIGHTS = {"renderer": "lit", "light_direction": "1,-1,0:1:1,0.5,0.2", "sky": 1}
CASES = {
    "default": ("smoke", 1, LOOK | {"upres": 2, "displacement": "offset"}),
    "keyframe": ("smoke", 2, LOOK | {"camera": "front"}),
    "unlit": ("smoke", 1, LOOK | {"renderer": "unlit", "fov": 40}),
    "lit colour": ("smoke", 1, LOOK | LIGHTS | {"attributes": "position,colour"}),
    "fire": ("fire", 1, DRAFT | {"renderer": "fire"}),
    "tracers": ("no velocity", 2, UNLIT | {"method": "lagrangian", "outline": 0.5, "divergence": 0.5}),
    "regions": (
        "fire",
        1,
        UNLIT | {"grid": "density", "style_for": "flame=swirls", "mask": "flame", "direction": "flow"},
    ),
    "terms": ("smoke", 1, UNLIT | dict.fromkeys(["nearest", "histogram", "content", "smoothness"], 1)),
    "prompt": ("smoke", 1, UNLIT | {"style": None, "pattern": "net", "prompt": "roses", "style_size": 128}),
    "plug-ins": ("smoke", 1, UNLIT | {"style": None, "loss": "bright", "custom_renderer": "top", "steps": 4}),
    "liquid": ("liquid", 1, DRAFT),
    "dust": ("dust", 1, DRAFT | {"attributes": "position,density,colour"}),
    "shape network": ("smoke", 2, {"model": "fire", "style_size": 64}),
    "motif network": ("smoke", 2, {"model": "swirls", "style_size": 48}),
    "colour network": ("smoke", 1, {"method": "network", "attributes": "colour", "style": "swirls", "style_size": 64}),
}
"""The kind of shot, its frame count, and the settings."""
TRANSFER_KINDS = "upload", "download", "synchronisation"
MAX_OPERATIONS = {"default": 227, "keyframe": 265, "unlit": 133, "fire": 131, "liquid": 245, "dust": 249}
"""PyTorch operations and kernel launches in one step, without views and allocations."""


@pytest.fixture(autouse=True, scope="module")
def use_equal_features():
    """Both devices use one convolution algorithm, as another's rounding can flip a ReLU or a pooling's maximum."""
    with (
        patch.object(torch.backends.mkldnn, "is_available", return_value=False),
        patch.object(feature_network, "select_fastest_dtype", return_value=torch.float32),
    ):
        yield


def make_frames(kind, count):
    if kind in ("liquid", "dust"):
        start = particle_fixtures.make_slab((14, 10, 5)) if kind == "liquid" else particle_fixtures.make_dust(900) / 3
        return particle_fixtures.make_shot(start, count)
    shot = volume_fixtures.make_shot(count, velocity=kind != "no velocity")
    frames = [{name: grid[::2, ::2, ::2] for name, grid in frame.items()} for frame in shot]
    if kind == "fire":
        return [frame | {"flame": frame["density"] ** 2, "temperature": frame["density"] * 900} for frame in frames]
    return frames


def compute_change(case, **options):
    kind, count, settings = CASES[case]
    frames = make_frames(kind, count)
    with patch.dict(plugins._REGISTRY, loss={}, renderer={}):
        vfx_stylize.add_loss("bright")(lambda pixels, mask: ((1 - pixels[..., 0]) * mask).mean())
        vfx_stylize.add_renderer("top")(lambda canvas: canvas.draw(canvas.density * (canvas.positions[:, 1] > 9)))
        results = vfx_stylize.stylize(frames, **settings, **options)
    changes = {}
    for index, (frame, result) in enumerate(zip(frames, results, strict=True)):
        for name, grid in result.items():
            changes[index, name] = grid - frame[name] if np.shape(frame.get(name)) == grid.shape else grid
    return changes


@contextmanager
def mark_stages(log):
    initialise_stage = ViewStage.__init__

    def record_stage(*arguments):
        log.record_event("mark", "stage")
        initialise_stage(*arguments)

    with patch.object(ViewStage, "__init__", record_stage):
        yield


@cache
def run_emulated(case, seed=0):
    with emulate_cuda(seed) as log, mark_stages(log):
        return compute_change(case, on_progress=lambda _: log.record_event("mark", "progress")), log


def find_steps(log):
    """Return the event range of each solver step, but those that prepare a stage."""
    marks = [(index, name) for index, (kind, name) in enumerate(log.events) if kind == "mark"]
    ranges = [(a, b) for (a, first), (b, last) in pairwise(marks) if "stage" not in first + last]
    return [(a, b) for a, b in ranges if any("_apply_steps_kernel" in name for _, name in log.events[a:b])]


def test_emulator_refuses_what_cuda_refuses():
    with emulate_cuda() as log:
        on_device, on_host = torch.ones(3, device="cuda"), torch.ones(3)
        cells = Cells.from_volume(Volume.from_dense(np.ones((1, 1, 3))), 0, on_device.device)
        for operation, error in [
            (lambda: on_device + on_host, "one device"),
            (lambda: on_host[on_device > 0], "one device"),
            (lambda: torch.stack([on_device[0], on_host[0]]), "one device"),
            (lambda: on_device.long() @ on_device.long(), "not implemented"),
            (lambda: np.asarray(on_device), "to numpy"),
            (lambda: smooth_values(on_host, cells, 1), "another device"),
        ]:
            with pytest.raises((RuntimeError, TypeError), match=error):
                operation()
        log.events.clear()
        assert float((on_device * on_host[0])[on_device > 0].sum()) == on_host.to("cuda").cpu().sum()
    kinds = [kind for kind, _ in log.events if kind in TRANSFER_KINDS]
    assert kinds == ["synchronisation", "synchronisation", "upload", "download"]


@pytest.mark.parametrize("case", CASES)
def test_cuda_matches_cpu_and_its_steps_never_wait(case):
    (actual, log), expected = run_emulated(case), compute_change(case, device="cpu")
    assert any(change.any() for change in expected.values())
    assert actual.keys() == expected.keys()
    for key, change in expected.items():
        assert np.linalg.norm(actual[key] - change) <= 0.01 * np.linalg.norm(change), key
    assert not log.count_events("order-dependent sum")

    steps = find_steps(log)
    assert steps or "network" in case
    assert case != "default" or ("launch", "_project_decals_kernel") in log.events
    transfers = [name for a, b in steps for name in log.count_events(*TRANSFER_KINDS, start=a, stop=b).elements()]
    assert len(transfers) == (case == "plug-ins"), transfers  # The last step checks a plug-in's losses.
    for start, stop in steps:
        assert log.count_events("operation", "launch", start=start, stop=stop).total() <= MAX_OPERATIONS.get(
            case, np.inf
        )


@pytest.mark.parametrize("case", ["unlit", "dust"])
def test_results_do_not_depend_on_the_order_of_items(case):
    np.testing.assert_equal(run_emulated(case, 1)[0], run_emulated(case)[0])


def test_float_sums_depend_on_the_order_of_items():
    """The emulator's shuffle detects what fixed point prevents."""
    with patch.object(project, "add_scattered", lambda sums, amounts, scatter, _: [scatter(sums, amounts), sums][1]):
        values, projection = torch.linspace(1, 2, 999), project.Projection(np.eye(4)[[0, 1, 3]], 4, 4)
        sums = set()
        for seed in range(4):
            with emulate_cuda(seed):
                positions = torch.full((999, 3), 1.3, device="cuda")
                sums.add(project.project_values(values.to("cuda"), positions, projection)[1, 1].item())
    assert len(sums) > 1


@pytest.mark.parametrize("channel_count", [1, 3])
def test_order_independent_adjoints_match_those_of_pytorch(channel_count):
    generator = torch.Generator().manual_seed(0)
    pixels = torch.rand(9, 14, channel_count, generator=generator).requires_grad_()
    grids = 2.4 * torch.rand(1, 20, 20, 2, generator=generator) - 1.2
    planes, rows = pixels.permute(2, 0, 1)[None], pattern._build_resize_matrix(9, 4, pixels.device)
    for actual, expected in [
        (upsample_image(pixels).permute(2, 0, 1)[None], F.interpolate(planes, scale_factor=2, mode="bilinear")),
        (prompt._extract_patches(pixels, grids), F.grid_sample(planes, grids, align_corners=False)),
        (rows.T @ planes, F.interpolate(planes, (4, 14), mode="bilinear", antialias=True)),
    ]:
        torch.testing.assert_close(actual, expected)
        weights = torch.rand(expected.shape, generator=generator)
        torch.testing.assert_close(*(torch.autograd.grad(each, pixels, weights) for each in (actual, expected)))


def test_upres_runs_on_the_jobs_device():
    with emulate_cuda() as log, use_device("cuda", 1):
        fine = upsample_volume(Volume.from_dense(np.ones((2, 2, 2))), 2, None)
    assert fine.values.sum() == pytest.approx(64)
    assert any("_sample_run_kernel" in name for _, name in log.events)


def test_cudnn_flags_are_set_and_restored(monkeypatch):
    cudnn = torch.backends.cudnn
    monkeypatch.setattr(cudnn, "benchmark", True)
    monkeypatch.setattr(cudnn.rnn, "fp32_precision", "ieee")
    with use_device("cpu", 1):
        assert (cudnn.benchmark, cudnn.deterministic, cudnn.conv.fp32_precision) == (False, True, "ieee")
        assert torch.conv2d(torch.ones(1, 1, 3, 3), torch.ones(1, 1, 3, 3)) == 9
    assert (cudnn.benchmark, cudnn.deterministic, cudnn.conv.fp32_precision) == (True, False, "tf32")


def test_training_does_not_depend_on_the_order_of_items(tmp_path):
    frames = make_frames("smoke", 2)
    for number, frame in enumerate(frames):
        vfx_stylize.write(tmp_path / f"smoke.{number}.vdb", frame)
    options = {"style": "swirls", "style_size": 32, "width": 4, "patch": 16, "views": 1, "steps": 2, "preview_every": 0}
    models = []
    for seed in range(2):
        with emulate_cuda(seed) as log:
            vfx_stylize.train(tmp_path / "smoke.#.vdb", output=tmp_path / f"{seed}.safetensors", **options)
        assert not log.count_events("order-dependent sum")
        models.append(ModelFile.from_path(tmp_path / f"{seed}.safetensors").read_arrays())
    assert models[0]["shape.last.weight"].any()
    np.testing.assert_equal(*models)


@pytest.mark.parametrize("kind", ["fire", "liquid"])
def test_files_are_painted_solved_reapplied_and_reviewed(kind, tmp_path):
    extension, name = (".bgeo", "P") if kind == "liquid" else (".vdb", "density")
    source, solved, applied = (tmp_path / f"{each}.#{extension}" for each in ("source", "solved", "applied"))
    for number, frame in enumerate(make_frames(kind, 2), 1):
        vfx_stylize.write(tmp_path / f"source.{number}{extension}", {k: v for k, v in frame.items() if k != "id"})
    distances = np.indices((24, 24, 24))[1].astype(np.float32) + (4 if kind == "liquid" else -6)
    write_vdb(tmp_path / "floor.vdb", [("solid", Volume.from_dense(distances))], classes=["level set"])
    view = {} if kind == "liquid" else {"grid": "density", "renderer": "lit"}
    settings = DRAFT | view | {"collider": tmp_path / "floor.vdb", "save_edits": True}
    with emulate_cuda():
        vfx_stylize.preview(source, output=tmp_path / "painted.png", frames="1", size=64, **view)
        image = Image.open(tmp_path / "painted.png").convert("RGB")
        ImageDraw.Draw(image).ellipse(list(np.multiply([0.3, 0.3, 0.5, 0.5], image.size * 2)), "black")
        image.save(tmp_path / "painted.png")
        report = vfx_stylize.stylize(source, solved, paint_over={1: tmp_path / "painted.png"}, **settings)
        vfx_stylize.apply(source, solved, applied, collider=settings["collider"])
        vfx_stylize.report(source, solved, output=tmp_path / "report.html", size=64)
    assert report.device == "cuda:0"
    frames = (vfx_stylize.read(tmp_path / f"{each}.2{extension}")[name] for each in ("source", "solved", "applied"))
    before, after, again = (each if name == "P" else each.to_dense(volume_fixtures.BOX) for each in frames)
    assert np.abs(after - again).max() < 0.02 * np.abs(after - before).max()


def test_a_frame_is_uploaded_once_and_its_result_is_downloaded_once(tmp_path):
    """The other transfers are brick tables, masks and decals, which are smaller."""
    frames = make_frames("smoke", 2)
    for number, frame in enumerate(frames, 1):
        vfx_stylize.write(tmp_path / f"smoke.{number}.vdb", frame)
    uploads, upload_volume = [], Grid.from_volume

    def record_upload(volume, device):
        uploads.append(volume.values.tobytes())
        return upload_volume(volume, device)

    def start_counting(*arguments, prepare=VolumeDomain.prepare):
        prepare(*arguments)
        uploads.clear()
        log.byte_counts.clear()
        log.events.clear()

    with (
        emulate_cuda() as log,
        patch.object(Grid, "from_volume", record_upload),
        patch.object(VolumeDomain, "prepare", start_counting),
    ):
        vfx_stylize.stylize(tmp_path / "smoke.#.vdb", tmp_path / "out.#.vdb", style="swirls", style_size=24)
    assert 2 <= len(uploads) == len(set(uploads)) <= 4
    downloads = log.count_events("download")
    sizes = {size for (kind, name), size in log.byte_counts.items() if kind == "download" and "/kernels/" in name}
    assert sum(count for name, count in downloads.items() if "/kernels/" in name) == 3 * len(frames)
    masses, mask, values = sorted(sizes)
    assert masses < mask / 10
    assert values == 4 * mask


def test_an_upload_is_shared_within_a_job_and_not_between_jobs():
    volume = Volume.from_dense(np.ones((2, 2, 2)))
    with emulate_cuda():
        for expected_sum in (8, 16):
            with use_device("cuda", 1) as device:
                assert get_shared_grid(volume, device) is get_shared_grid(volume, device)
                assert get_shared_grid(volume, device).values.sum().item() == expected_sum
            volume.values[:] *= 2


@pytest.mark.parametrize("kind", ["mesh", "level set"])
def test_surfaces_match_the_cpu(kind, tmp_path):
    positions, normals, quads = surface_fixtures.make_torus(48, 20)
    distances = surface_fixtures.measure_sphere((20, 20, 20), 9)
    if kind == "mesh":
        triangles = np.vstack([quads[:, :3], quads[:, [0, 2, 3]]])
        source = surface_fixtures.write_bobj(tmp_path / "in.bobj.gz", positions, normals, triangles)
    else:
        source = surface_fixtures.write_level_sets(tmp_path / "in.vdb", surface=distances)

    def read_values(path):
        return open_cache(path).read_points().positions if kind == "mesh" else surface_fixtures.read_distances(path)

    def compute_surface_change(device):
        output = tmp_path / device / source.name
        vfx_stylize.stylize(source, output, style="swirls", steps=2, device=device)
        return read_values(output) - read_values(source)

    with emulate_cuda() as log:
        actual = compute_surface_change("cuda")
    expected = compute_surface_change("cpu")
    assert np.linalg.norm(actual - expected) < 0.01 * np.linalg.norm(expected)
    assert log.count_events("launch")
    assert not log.count_events("order-dependent sum")


def test_doctor_compares_a_solve_on_both_devices():
    with emulate_cuda():
        check = next(check for check in doctor.run_checks(Settings(device="cuda"), False) if check.name == "solve")
    assert (check.state, "differs by 0.0%" in check.found, "repeats exactly" in check.found) == ("ok", True, True)


@pytest.mark.parametrize(
    ("changes", "state"), [((1, 2, 2), "failed"), ((1, np.nan, np.nan), "failed"), ((1, 1, 1.001), "warning")]
)
def test_doctor_reports_a_wrong_or_unrepeatable_solve(changes, state):
    pending = cycle(changes)
    with patch("vfx_stylize.pipeline.stylize.stylize_memory", lambda frames, *_: [frames[0] + next(pending)]):
        assert doctor._check_solve(Settings())[0] == state
