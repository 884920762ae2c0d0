"""`RESULTS_VERSION` changes whenever results do, so that a resumed shot never mixes frames of two solvers.

After changing the numerics, increment `RESULTS_VERSION` and run `python tests/test_results_version.py`.
"""

import json
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch

import particle_fixtures
import vfx_stylize
import volume_fixtures
from vfx_stylize.losses import feature_network
from vfx_stylize.methods import lagrangian, relief, transport
from vfx_stylize.pipeline.cache_keys import RESULTS_VERSION

REFERENCE_PATH = Path(__file__).with_name("results_version.json")
PROJECTION_COUNT = 16
TOLERANCE = 0.01
"""Relative to the norm of the stored projections. Another instruction set changes them by up to 0.002."""
SOLVER_SETTINGS = {"style": "swirls", "steps": 2, "style_size": 32}
CASES = {
    "unlit": SOLVER_SETTINGS | {"renderer": "unlit"},
    "lit": SOLVER_SETTINGS | {"renderer": "lit", "smoothness": 0.01},
    "decals": {"style": "swirls", "style_size": 24},
    "fire": SOLVER_SETTINGS | {"renderer": "fire"},
    "particles": SOLVER_SETTINGS,
    "model": {"model": "swirls", "style_size": 64},
    "unet": {"model": "fire", "style_size": 64},
    "colour_network": {"method": "network", "attributes": "colour", "style": "swirls", "style_size": 64},
}


def make_frames(case):
    """Return two frames, so that advection and blending are covered too."""
    if case == "particles":
        return particle_fixtures.make_shot(particle_fixtures.make_slab((14, 10, 5)), 2)
    frames = [{name: grid[::2, ::2, ::2] for name, grid in frame.items()} for frame in volume_fixtures.make_shot(2)]
    return [frame | {"flame": frame["density"] ** 2} for frame in frames] if case == "fire" else frames


def compute_projections(case):
    """Project the change of every field onto seeded random directions."""
    frames = make_frames(case)
    with patch.object(feature_network, "select_fastest_dtype", return_value=torch.float32):
        results = vfx_stylize.stylize(frames, device="cpu", threads=1, **CASES[case])
    change = np.concatenate(
        [
            np.ravel(result[name] - frame.get(name, 0))
            for frame, result in zip(frames, results, strict=True)
            for name in sorted(result)
        ]
    )
    # The stream of RandomState, unlike that of Generator, is the same in every NumPy release.
    return np.random.RandomState(0).standard_normal((PROJECTION_COUNT, len(change))) @ change


def compute_relative_error(actual, expected):
    return np.linalg.norm(np.subtract(actual, expected)) / np.linalg.norm(expected)


def read_reference(path=REFERENCE_PATH):
    return json.loads(path.read_text())


def write_reference(path, projections):
    """Store `projections`, by case. Exit with an error if they differ from those stored for the same version."""
    if path.exists() and (stored := read_reference(path))["version"] == RESULTS_VERSION:
        for case in sorted(projections.keys() & stored["cases"].keys()):
            if not (error := compute_relative_error(projections[case], stored["cases"][case])) <= TOLERANCE:
                sys.exit(f"{case} changed by {error:.2%}. First increment RESULTS_VERSION in pipeline/cache_keys.py.")
    cases = {case: [float(f"{value:.6g}") for value in values] for case, values in projections.items()}
    path.write_text(json.dumps({"version": RESULTS_VERSION, "cases": cases}, indent=1) + "\n")


def test_reference_has_the_current_version():
    assert read_reference()["version"] == RESULTS_VERSION, "Run `python tests/test_results_version.py`"


@pytest.mark.parametrize("case", CASES)
def test_results_match_the_reference(case):
    error = compute_relative_error(compute_projections(case), read_reference()["cases"][case])
    assert error <= TOLERANCE, "Results changed: increment RESULTS_VERSION, and run this file with Python"


@pytest.mark.parametrize(
    ("case", "module", "constant"),
    [
        ("unlit", transport, "MAX_DISPLACEMENT_DEVIATION"),
        ("lit", relief, "MIN_WEIGHT"),
        ("particles", lagrangian, "DISPLACEMENT_RATE"),
    ],
)
def test_a_small_change_of_a_solver_constant_exceeds_the_tolerance(monkeypatch, case, module, constant):
    monkeypatch.setattr(module, constant, 1.03 * getattr(module, constant))
    assert compute_relative_error(compute_projections(case), read_reference()["cases"][case]) > TOLERANCE


def test_changed_values_are_stored_only_under_a_new_version(tmp_path):
    path = tmp_path / "reference.json"
    write_reference(path, {"unlit": [1.0]})
    with pytest.raises(SystemExit, match="increment RESULTS_VERSION"):
        write_reference(path, {"unlit": [1.1]})
    assert read_reference(path)["cases"] == {"unlit": [1.0]}
    path.write_text(json.dumps(read_reference(path) | {"version": RESULTS_VERSION - 1}))
    write_reference(path, {"unlit": [1.1]})
    assert read_reference(path) == {"version": RESULTS_VERSION, "cases": {"unlit": [1.1]}}


if __name__ == "__main__":
    write_reference(REFERENCE_PATH, {case: compute_projections(case) for case in CASES})
