"""Compares the unlit renderer with closed forms, the papers' ray march and finite differences."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation
from torch.testing import assert_close

import twins
from vfx_stylize import SettingsError, Volume
from vfx_stylize.kernels.cells import DensityField
from vfx_stylize.render.camera import Camera, Viewport, sample_cone_angles
from vfx_stylize.render.unlit import compute_column_density, compute_opacity

SHAPE = (30, 26, 28)


def make_gaussian(radius=4.0):
    return torch.exp(-(twins.make_lattice(SHAPE) - torch.tensor(SHAPE) / 2).square().sum(-1) / (2 * radius**2))


def make_centred_transform(linear):
    matrix = np.eye(4)
    matrix[:3, :3], matrix[:3, 3] = linear, -linear @ SHAPE / 2
    return matrix


def build_field_and_viewport(dense, world_from_index, camera, pixel_size, device):
    density_field = DensityField.from_volumes(
        [Volume.from_dense(dense, world_from_index=world_from_index)], 0, 0, device
    )
    return density_field, Viewport.from_points(density_field.bounding_points, camera, pixel_size)


@pytest.mark.parametrize("size", [(0.5, 0.5, 0.5), (1.0, 0.5, 0.25)])
def test_slab_opacity_follows_the_beer_lambert_law(size, device):
    density_field, viewport = build_field_and_viewport(
        torch.full((20, 20, 40), 0.3), np.diag([*size, 1]), Camera(), 0.5, device
    )
    image = compute_opacity(compute_column_density(density_field.density, density_field.cells, viewport), 0.2)
    centre = image[-viewport.top - 15 : -viewport.top - 4, -viewport.left + 4 : -viewport.left + 15].cpu()
    assert_close(centre, torch.full_like(centre, 1 - math.exp(-0.2 * 0.3 * 40 * size[2])))


@pytest.mark.parametrize("angles", [(45, 0), (0, 45), (44, 0), (26.565, 0), (30, 0)])
def test_smooth_density_has_no_moire_at_oblique_angles(angles, device):
    density_field, viewport = build_field_and_viewport(
        make_gaussian(5), make_centred_transform(np.eye(3)), Camera().rotate_yaw_pitch(*angles), 1.0, device
    )
    centre = compute_column_density(density_field.density, density_field.cells, viewport)[
        -viewport.top - 3 :, -viewport.left - 3 :
    ][:7, :7]
    assert max(centre.diff(4, axis).abs().max() for axis in (0, 1)) < 0.15 * centre.max()


@pytest.mark.parametrize("distance", [math.inf, 30.0])
@pytest.mark.parametrize("angles", [(0, 0), (17, -9), (200, 60)])
def test_gaussian_column_density_matches_closed_form(angles, distance, device):
    camera = Camera(distance=distance).rotate_yaw_pitch(*angles)
    density_field, viewport = build_field_and_viewport(
        make_gaussian(3.5), make_centred_transform(np.eye(3) / 2), camera, 0.5, device
    )
    bottom, right = viewport.top + viewport.row_count, viewport.left + viewport.column_count
    rows, columns = np.mgrid[viewport.top : bottom, viewport.left : right]
    off_axis = np.hypot(rows, columns) * 0.5
    ray_distance = off_axis / np.hypot(1, off_axis / distance)
    expected = math.sqrt(math.tau) * 1.75 * np.exp(-(ray_distance**2) / (2 * 1.75**2))
    error = (
        np.abs(compute_column_density(density_field.density, density_field.cells, viewport).cpu().numpy() - expected)
        / expected.max()
    )
    # Along the axis of a perspective camera, distant voxels alias with the pixels by a few percent.
    assert error.max() < (0.03 if math.isinf(distance) else 0.04)
    assert error.mean() < 1e-3


@pytest.mark.parametrize("distance", [math.inf, 45.0])
def test_image_and_gradient_match_a_ray_march_through_a_mirrored_sheared_grid(distance, device):
    linear = Rotation.from_euler("xyz", (20, 35, 10), degrees=True).as_matrix() @ [[-1, 0.2, 0], [0, 0.8, 0], [0, 0, 1]]
    dense = (make_gaussian() * (1.5 + torch.sin(twins.make_lattice(SHAPE).sum(-1) / 4))).requires_grad_()
    camera = Camera(distance=distance).rotate_yaw_pitch(25, 10)
    density_field, viewport = build_field_and_viewport(
        dense.detach(), make_centred_transform(linear), camera, 1.0, device
    )
    viewport = replace(viewport, left=-12, top=-10, column_count=24, row_count=20)
    density = density_field.density.requires_grad_()
    actual = compute_opacity(compute_column_density(density, density_field.cells, viewport), 0.1)
    expected = twins.render_unlit(dense, make_centred_transform(linear), viewport, 0.1, 44, 200)
    assert (actual.cpu() - expected).abs().max() < 0.02
    assert (actual.cpu() - expected).abs().mean() < 0.004

    # The march's per-voxel gradient aliases with its rays, so compare derivatives along smooth directions.
    positions = density_field.cells.positions.cpu()
    directions = torch.cos(
        torch.tensor([[0, 0, 0], [0.2, 0, 0], [0, 0.3, 0.1], [0.1, -0.1, 0.25]]) @ (positions.T - 14)
    )
    actual_gradient = torch.autograd.grad(actual.square().sum(), density)[0].cpu()
    expected_gradient = torch.autograd.grad(expected.square().sum(), dense)[0][positions.long().unbind(1)]
    assert_close(
        directions @ actual_gradient,
        directions @ expected_gradient,
        rtol=0.02,
        atol=0.005 * float(expected_gradient.sum()),
    )


@pytest.mark.parametrize("distance", [math.inf, 40.0])
def test_the_gradient_matches_finite_differences(distance, device):
    density_field, viewport = build_field_and_viewport(
        make_gaussian(),
        make_centred_transform(np.eye(3)),
        Camera(distance=distance).rotate_yaw_pitch(12, 31),
        1.0,
        device,
    )
    generator = torch.Generator().manual_seed(0)
    weight = torch.rand(viewport.row_count, viewport.column_count, generator=generator).to(device)
    direction = torch.rand(len(density_field.cells), generator=generator).to(device) * density_field.density

    def compute_loss(density):
        return (
            compute_opacity(compute_column_density(density, density_field.cells, viewport), 0.2).double() * weight
        ).sum()

    density = density_field.density.requires_grad_()
    derivative = torch.autograd.grad(compute_loss(density), density)[0] @ direction
    assert_close(
        derivative,
        ((compute_loss(density + 0.01 * direction) - compute_loss(density - 0.01 * direction)) / 0.02).float(),
        rtol=1e-3,
        atol=0,
    )


@pytest.mark.parametrize(
    ("camera", "right", "up"),
    [
        (Camera.from_up_axis("y"), (1, 0, 0), (0, 1, 0)),
        (Camera.from_up_axis("z"), (1, 0, 0), (0, 0, 1)),
        (Camera.from_up_axis("y").rotate_yaw_pitch(90, 0), (0, 0, -1), (0, 1, 0)),
        (Camera.from_up_axis("y").rotate_yaw_pitch(0, 90), (1, 0, 0), (0, 0, -1)),
    ],
)
def test_cameras_are_upright_and_right_handed(camera, right, up):
    viewport = Viewport(camera, 1.0, 0, 0, 8, 8)
    assert viewport.compute_pixel_from_world() @ [*(2 * np.array(right) + 3 * np.array(up)), 1] == pytest.approx(
        [2, -3, 1]
    )
    assert np.cross(right, up) == pytest.approx(camera.axes[2])


def test_cone_views_fill_the_cone_in_yaw_and_pitch():
    views = np.array(sample_cone_angles(40, 20, np.random.default_rng(0)))
    assert np.degrees(np.arccos(np.cos(np.radians(views)).prod(axis=1))).max() <= 20
    assert np.abs(views.mean(0)).max() < 2
    assert views.std(0) == pytest.approx([10, 10], abs=1)


def test_oversized_viewport_is_rejected():
    with pytest.raises(SettingsError, match="Raise --style-size"):
        Viewport.from_points(np.array([[0, 0, 0], [5000.0, 5000, 0]]), Camera(), 1.0)
