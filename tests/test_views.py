"""Batches of views: static shapes, and agreement with one view at a time."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import volume_fixtures
from vfx_stylize import Settings, Volume
from vfx_stylize.kernels.cells import DensityField
from vfx_stylize.losses.feature_network import FeatureNetwork
from vfx_stylize.losses.objective import Objective
from vfx_stylize.methods.edit import Edit
from vfx_stylize.methods.frame import DeviceFrame, SupportFrame
from vfx_stylize.methods.schedule import StepSchedule
from vfx_stylize.methods.transport import TransportMethod
from vfx_stylize.methods.views import FINE, ViewSampler, ViewStage
from vfx_stylize.notation import Curve
from vfx_stylize.pipeline.inputs.parsing import resolve_settings
from vfx_stylize.render.camera import Camera, FixedRig
from vfx_stylize.render.factory import create_renderer
from vfx_stylize.sources.style_image import Style
from vfx_stylize.sources.weights import load_weights

CAMERAS = tuple(Camera().rotate_yaw_pitch(yaw, pitch) for yaw, pitch in ((0, 0), (50, 20), (100, -30)))


def build_sampler(device, **values):
    settings = resolve_settings(Settings(style="swirls", cone=180, **values))
    network = FeatureNetwork(load_weights(None), device, torch.float32)
    objective = Objective(
        [Style.from_path_or_name("swirls")], settings.objective, network, Curve.from_constant(48), False
    )
    renderer = create_renderer(settings.render, Camera(), 0.3, 1.0)
    sampler = ViewSampler(objective, renderer, settings.render.renderer, FixedRig(Camera()), 180, 1.0, 0.3)
    volume = Volume.from_dense(volume_fixtures.make_density()[::2, ::2, ::2])
    return sampler, DeviceFrame(DensityField.from_volumes([volume], 1.0, 2, device)), settings


class ConvolutionShapes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.steps = [[]]

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        if "convolution" in function.__name__:
            self.steps[-1].append(arguments[0].shape)
        return function(*arguments, **keywords or {})


@pytest.mark.parametrize("renderer", ["unlit", "lit", "fire", "liquid"])
def test_a_batch_renders_as_its_single_views_do(renderer, device):
    sampler, frame, _ = build_sampler(device, renderer=renderer)
    viewports = ViewStage(sampler, frame, CAMERAS, FINE, 0).get_batch(CAMERAS).viewports
    images = sampler.renderer.render_views(frame.medium, viewports)
    assert images.shape[:3] == (3, viewports[0].row_count, viewports[0].column_count)
    for image, viewport in zip(images, viewports, strict=True):
        assert image.max() > 0.1
        torch.testing.assert_close(image, sampler.renderer(frame.medium, viewport), atol=1e-5, rtol=1e-5)


def test_a_batch_has_the_losses_and_gradients_of_its_single_views(device):
    sampler, frame, _ = build_sampler(device, content=0.5, smoothness=0.5)
    stage, density = ViewStage(sampler, frame, CAMERAS, FINE, 0), (frame.density * 0.8).requires_grad_()
    medium = type(frame.medium)(frame.cells, density)

    def evaluate_views(cameras):
        batch = stage.get_batch(cameras)
        losses = batch.compute_losses(batch.render_images(medium))
        return losses, torch.autograd.grad(losses.sum(), density)[0]

    losses, gradient = evaluate_views(CAMERAS)
    singles = [evaluate_views((camera,)) for camera in CAMERAS]
    torch.testing.assert_close(losses, torch.cat([loss for loss, _ in singles]), atol=0, rtol=1e-3)
    assert (gradient - sum(each for _, each in singles)).norm() < 0.02 * gradient.norm()


def test_the_common_crop_keeps_all_of_each_view(device):
    sampler, frame, _ = build_sampler(device)
    stage = ViewStage(sampler, frame, CAMERAS, FINE, 0)
    for camera in CAMERAS:
        alone = ViewStage(sampler, frame, [camera], FINE, 0)
        assert stage.get_coverage(camera).sum().item() == pytest.approx(alone.get_coverage(camera).sum().item(), abs=4)


@pytest.mark.parametrize("view_count", [1, 2])
def test_every_step_of_a_stage_has_the_same_shapes(view_count):
    sampler, frame, settings = build_sampler(torch.device("cpu"))
    recorder, schedule = ConvolutionShapes(), StepSchedule(fine_steps=5, view_count=view_count)
    method = TransportMethod(sampler, settings.solver, lambda _: recorder.steps.append([]))
    initial_edit = Edit(torch.zeros(len(frame.cells), 4), frame.cells)
    with recorder:
        edit = method.solve_keyframe([SupportFrame(frame)], initial_edit, schedule, np.random.default_rng(0))
    assert edit.values.abs().max() > 0.1
    # The first step's record also has the preparation of the style targets.
    second, *others = recorder.steps[1:-1]
    assert len(second) > 8 * view_count
    assert others == [second] * 3
