"""Comparing the outputs and gradients of two functions."""

import torch


def both_passes(function, inputs, cotangent):
    leaves = [tensor.to(cotangent.dtype).detach().requires_grad_() for tensor in inputs]
    output = function(*leaves)
    return [output, *torch.autograd.grad(output, leaves, cotangent)]


def assert_same_passes(function, truth, inputs, tolerance):
    cotangent = torch.randn_like(inputs[2])
    actual = both_passes(function, inputs, cotangent)
    expected = both_passes(truth, inputs, cotangent.double())
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance, check_dtype=False)
