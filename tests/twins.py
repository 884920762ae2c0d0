"""Dense PyTorch reference implementations of the kernels. Arrays are indexed [x, y, z]."""

import itertools

import torch
import torch.nn.functional as F


def make_lattice(shape):
    return torch.stack(torch.meshgrid(*(torch.arange(n, dtype=torch.float32) for n in shape), indexing="ij"), -1)


def sample_trilinear(dense, positions):
    """Interpolate (X, Y, Z, C) `dense` at (..., 3) index `positions`; zero outside the array."""
    low, total = positions.detach().floor(), 0
    size = torch.tensor(dense.shape[:3])
    for corner in itertools.product((0, 1), repeat=3):
        corners = (low + torch.tensor(corner)).long()
        weight = (1 - (positions - corners).abs()).prod(-1) * ((corners >= 0) & (corners < size)).all(-1)
        total = total + weight[..., None] * dense[torch.minimum(corners.clamp_min(0), size - 1).unbind(-1)]
    return total


def deform_density(dense, positions, edit):
    return sample_trilinear(dense[..., None], positions - edit[:, :3])[:, 0] * edit[:, 3].exp()


def project_values(values, positions, matrix, row_count, column_count):
    """Evaluate every voxel's filter at every pixel."""
    matrix = torch.tensor(matrix)
    u, v, w = (F.pad(positions.double(), (0, 1), value=1) @ matrix.T).T

    def compute_filter_weights(centres, axis, count):
        coordinates = (centres / w)[:, None]
        _, second, longest = (matrix[axis, :3] - coordinates.clamp(0, count) * matrix[2, :3]).abs().sort().values.T
        radius = ((longest + second * ((second / longest - 0.42) / 0.06).clamp(0, 1)) / w).clamp_min(1)[:, None]
        return (1 - (torch.arange(count) - coordinates).abs() / radius).clamp_min(0) / radius

    weights = values * (w >= 0.05) / w**2
    return torch.einsum(
        "m,mr,mc->rc", weights, compute_filter_weights(v, 1, row_count), compute_filter_weights(u, 0, column_count)
    )


def render_unlit(dense, world_from_index, viewport, extinction, length, step_count=400):
    """The papers' renderer: density times transmittance, summed along each pixel's ray."""
    right, up, back = torch.tensor(viewport.camera.axes)
    target = torch.tensor(viewport.camera.target)
    rows, columns = torch.meshgrid(torch.arange(viewport.row_count), torch.arange(viewport.column_count), indexing="ij")
    points = target + viewport.pixel_size * (
        (columns + viewport.left)[..., None] * right - (rows + viewport.top)[..., None] * up
    )
    directions = F.normalize((points - target) / viewport.camera.distance - back, dim=-1)
    distances = (torch.arange(step_count) + 0.5) / step_count * length - length / 2
    world = points[..., None, :] + distances[:, None] * directions[..., None, :]
    index = F.pad(world, (0, 1), value=1) @ torch.tensor(world_from_index).inverse().T
    depth = sample_trilinear(dense[..., None], index[..., :3].float())[..., 0] * extinction * length / step_count
    return (depth * torch.exp(depth / 2 - depth.cumsum(-1))).sum(-1)


def shift_axis(dense, axis, offset):
    """Return each element's neighbour at `offset` (1 or -1) along `axis`. The array's border must be zero."""
    return dense.roll(-offset, axis)


def smooth_values(dense, mask):
    """Blur (X, Y, Z, C) `dense`, substituting a cell's own value for each neighbour outside `mask`."""
    total = 2 * dense
    for axis, offset in itertools.product(range(3), (-1, 1)):
        total = total + torch.where(shift_axis(mask, axis, offset)[..., None], shift_axis(dense, axis, offset), dense)
    return total / 8 * mask[..., None]


def compute_gradient(dense):
    return torch.stack([shift_axis(dense, axis, 1) - shift_axis(dense, axis, -1) for axis in range(3)], -1) / 2


def compute_divergence(vectors):
    return sum(compute_gradient(vectors[..., axis])[..., axis] for axis in range(3))


def extract_features(weights, image):
    """Return VGG-16's relu1_1 to relu4_1 activations of a greyscale `image`, each (C, H, W)."""
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    x, features = (image - mean) / deviation, []
    for block in ((0, 2), (5, 7), (10, 12, 14), (17,)):
        for layer in block:
            weight, bias = (torch.tensor(weights[f"features.{layer}.{part}"]) for part in ("weight", "bias"))
            x = F.conv2d(x, weight, bias, padding=1).relu()
            if layer == block[0]:
                features.append(x)
        x = F.max_pool2d(x, 2)
    return features


def compute_gram_matrices(weights, image, mask):
    matrices = []
    for depth, layer in enumerate(extract_features(weights, image)):
        coverage = F.avg_pool2d(mask[None], 2**depth)[0]
        matrices.append(torch.einsum("ahw,bhw->ab", layer * coverage, layer) / coverage.sum())
    return matrices


def splat_particles(amounts, positions, widths, shape):
    """Return (X, Y, Z, C) sums, by integrating every particle's triangle filter over every cell."""

    def integrate_filter(t):
        return (F.relu(t + 1) ** 2 - 2 * F.relu(t) ** 2 + F.relu(t - 1) ** 2) / 2

    faces = [
        (torch.arange(n + 1) - 0.5 - positions[:, axis, None].double()) / widths[:, None]
        for axis, n in enumerate(shape)
    ]
    return torch.einsum(
        "nc,nx,ny,nz->xyzc", amounts.double(), *(integrate_filter(t).diff(dim=1) for t in faces)
    ).float()
