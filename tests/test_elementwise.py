"""Compares each fused operator, and its generated adjoint, with the same formula in PyTorch."""

from types import FunctionType, SimpleNamespace

import pytest
import torch
import warp as wp
from torch.testing import assert_close

from march_twins import assert_matches_reference, make_random, run_with_thread_counts
from vfx_stylize.kernels.elementwise import ElementwiseOperator, elementwise
from vfx_stylize.methods import relief
from vfx_stylize.render import fire, liquid, lit, renderer, unlit

OPERATORS = {
    name: member
    for module in (relief, fire, liquid, lit, renderer, unlit)
    for name, member in vars(module).items()
    if isinstance(member, ElementwiseOperator)
}


def stack_components(*components):
    return torch.stack(torch.broadcast_tensors(*map(torch.as_tensor, components)))


TORCH_BUILTINS = SimpleNamespace(
    **{name: getattr(torch, name) for name in ("exp", "log", "tanh", "sqrt", "pow", "where", "clamp")},
    max=lambda a, b: a.clamp_min(b),
    min=lambda a, b: a.clamp_max(b),
    lerp=lambda a, b, t: a + (b - a) * t,
    length=lambda vector: vector.norm(dim=0),
    vec2=stack_components,
    vec3=stack_components,
)


def convert_to_torch(function):
    """Return a device function that runs on tensors, so that autograd differentiates it."""
    names = function.__globals__ | {"wp": TORCH_BUILTINS, "float": lambda value: value}
    names |= {
        name: convert_to_torch(names[name].func)
        for name in function.__code__.co_names
        if isinstance(names.get(name), wp.Function)
    }
    return FunctionType(function.__code__, names)


@elementwise(differentiable_count=2)
def mix_values(a: float, b: float, weight: float) -> wp.vec2:
    return wp.vec2(a * b * weight, a - b)


@pytest.mark.parametrize("name", OPERATORS)
def test_operator_matches_its_formula_in_pytorch(name, device):
    operator = OPERATORS[name]
    arguments = [0.02 + 0.9 * make_random(700, seed=seed) for seed in range(operator.argument_count)]
    inputs = [each.requires_grad_() for each in arguments[: operator.differentiable_count]]
    actual = torch.stack(operator(*(each.to(device) for each in arguments)))
    expected = convert_to_torch(operator.function)(*(each.double() for each in arguments)).view(actual.shape)
    if inputs:
        assert_matches_reference(actual, expected, inputs)
    assert_close(actual.cpu(), expected.float(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("first_shape", "second_shape"),
    [((600,), ()), ((3, 1), (1, 300)), ((2, 5, 7, 1), (2, 1, 1, 1)), ((4, 5, 3), (5, 1))],
)
def test_strided_arguments_are_broadcast_and_unused_results_have_no_gradient(first_shape, second_shape, device):
    a, b = make_random((*first_shape, 2)).requires_grad_(), make_random(second_shape, seed=1).requires_grad_()
    actual, _ = mix_values(a.to(device)[..., 1], b.to(device), 3.0)
    assert_matches_reference(actual, a[..., 1] * b * 3, [a, b])


def test_empty_tensors_give_empty_results():
    assert [each.shape for each in mix_values(torch.zeros(0, 3), 1.0, 1.0)] == [(0, 3), (0, 3)]


def test_results_do_not_depend_on_the_thread_count():
    assert torch.equal(*run_with_thread_counts(lambda: mix_values(make_random(2, 100_001), 0.3, 0.7)[0]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((torch.ones(2).double(), 1.0, 1.0), "expected float32"), ((torch.ones(2), 1.0), "expected 3")],
)
def test_wrong_arguments_are_rejected(arguments, message):
    with pytest.raises(TypeError, match=message):
        mix_values(*arguments)


def test_tone_map_matches_gamma_below_the_knee_and_approaches_one():
    light = torch.tensor([0, 5e-4, 0.01, renderer.TONE_MAP_KNEE])
    assert_close(renderer.apply_tone_map(light), renderer.encode_gamma(light))
    assert 0.999 < renderer.apply_tone_map(torch.tensor([30.0])) <= 1
