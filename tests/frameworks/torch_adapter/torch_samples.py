"""Runs the samples that ship with PyTorch through our functions and modules, and torch's own."""

import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db

import fused_xent.torch as ours

warnings.simplefilter("ignore")


def compare(got, want, got_inputs, want_inputs):
    torch.testing.assert_close(got, want, equal_nan=True)
    upstream = torch.randn_like(want)
    got_grads = torch.autograd.grad(got, got_inputs, upstream)
    want_grads = torch.autograd.grad(want, want_inputs, upstream)
    if want.isnan().any():  # a mean of nothing, whose gradient we define as 0
        want_grads = [torch.zeros_like(grad) for grad in want_grads]
    torch.testing.assert_close(got_grads, want_grads)


def differentiable(*values):
    return [v for v in values if isinstance(v, torch.Tensor) and v.requires_grad]


checked = 0
for info in op_db:
    if info.name in ("nn.functional.cross_entropy", "nn.functional.linear_cross_entropy"):
        function = getattr(ours, info.name.rpartition(".")[2])
        for sample in info.sample_inputs("cpu", torch.float64, requires_grad=True):
            arguments = sample.input, *sample.args
            inputs = differentiable(*arguments, *sample.kwargs.values())
            compare(
                function(*arguments, **sample.kwargs),
                info.op(*arguments, **sample.kwargs),
                inputs,
                inputs,
            )
            checked += 1

for info in module_db:
    if info.name in ("nn.CrossEntropyLoss", "nn.LinearCrossEntropyLoss"):
        for sample in info.module_inputs_func(
            info, device="cpu", dtype=torch.float64, requires_grad=True, training=True
        ):
            made, called = sample.constructor_input, sample.forward_input
            kinds = getattr(ours, info.module_cls.__name__), info.module_cls
            mine, theirs = (kind(*made.args, **made.kwargs).double() for kind in kinds)
            mine.load_state_dict(theirs.state_dict())
            inputs = differentiable(*called.args)
            compare(
                mine(*called.args),
                theirs(*called.args),
                [*inputs, *mine.parameters()],
                [*inputs, *theirs.parameters()],
            )
            checked += 1

# Older versions have no linear form, and so fewer samples.
assert checked > (200 if hasattr(torch.nn, "LinearCrossEntropyLoss") else 50), checked
print(checked, "samples agree")
