"""Most runs in the suite share a style and a shot. Two pure functions of those are computed once for each input."""

import gc
import hashlib
from contextlib import contextmanager
from unittest.mock import patch

import torch

from vfx_stylize.domains import volume_upload
from vfx_stylize.kernels.threads import get_thread_count
from vfx_stylize.losses import gram, objective
from vfx_stylize.temporal import flow


def memoise(function, describe_arguments):
    """`describe_arguments` returns the call's tensors and its other inputs. Calls on other devices are not cached."""
    results = {}

    def call_function(*arguments):
        tensors, values = describe_arguments(*arguments)
        if torch.cuda.is_available():
            return function(*arguments)
        digests = [(each.shape, hashlib.sha1(each.numpy().tobytes()).digest()) for each in tensors]
        key = repr((digests, values, get_thread_count(), torch.backends.mkldnn.is_available()))
        if key not in results:
            results[key] = function(*arguments)
        return results[key]

    return call_function


def describe_style(style, alpha):
    first_weight = style.network.full_network.layers[0].convolutions[0].weight
    return [style.pixels, alpha, first_weight.float()], style.network.dtype


def describe_pairs(pairs, *values):
    frames = [frame for pair in pairs for frame in pair]
    tensors = [tensor for frame in frames for tensor in (frame.density, frame.velocity, frame.cells.positions)]
    return tensors, ([frame.cells.world_from_index.tolist() for frame in frames], values)


@contextmanager
def memoise_measurements():
    gc.freeze()  # The collector would scan the libraries' objects again and again.
    with (
        patch.object(objective, "GramLoss", memoise(gram.GramLoss, describe_style)),
        patch.object(volume_upload, "fit_velocity_convention", memoise(flow.fit_velocity_convention, describe_pairs)),
    ):
        yield
    gc.unfreeze()
