"""Narrow heads under a bias that the batch shares have kernels of their own."""

from dataclasses import replace

import pytest
import torch
from support import assert_accurate, inputs_for, problem, recorded

from flashtune.core.call import View
from flashtune.hardware.cards import CARDS
from flashtune.kernels.portable.shared_bias import plan
from flashtune.runtime.describe import call_of, input_layouts
from flashtune.runtime.dispatch import first_candidate
from flashtune.runtime.request import Options

SWIN = problem(batch=1024, queries=144, heads=6, dim=32, mask="dense")


@pytest.mark.parametrize(
    ("features", "shape", "dtype"),
    [
        ({"batch": 5}, (1, 2, 70, 70), torch.bfloat16),
        ({"batch": 3, "keys": 37, "heads": 4, "kv_heads": 2, "dim": 24, "dtype": "float16"}, (70, 37), torch.float32),
        ({"batch": 2, "dropout": 0.2, "softcap": 5.0, "sinks": True, "alibi": True}, (2, 70, 70), torch.bfloat16),
        ({"batch": 3, "dim": 16, "v_dim": 32}, (1, 2, 1, 70), torch.bfloat16),
        ({"batch": 3}, (70, 70), torch.bool),
    ],
    ids=str,
)
@pytest.mark.parametrize("kernel_device", ["portable"], indirect=True)
def test_a_team_of_sequences_is_accurate(kernel_device, monkeypatch, features, shape, dtype):
    monkeypatch.setattr(plan, "FEWEST_WAVES", 0)
    inputs = inputs_for(kernel_device, **{"queries": 70, "dim": 32, "mask": "dense"} | features)
    bias = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(kernel_device)
    bias[..., 3:9] = -torch.inf
    if shape[-2] > 1:
        bias[..., 5, :] = -torch.inf
    inputs.tensors["attn_mask"] = bias > 0 if dtype == torch.bool else bias.to(dtype).requires_grad_()
    with recorded() as ran:
        assert_accurate(inputs)
    assert {entry.kernel for entry in ran} == {"portable.shared_bias_forward", "portable.shared_bias_backward"}


@pytest.mark.parametrize("kernel_device", ["portable"], indirect=True)
def test_a_huge_bias_is_accurate(kernel_device, monkeypatch):
    monkeypatch.setattr(plan, "FEWEST_WAVES", 0)
    inputs = inputs_for(kernel_device, batch=3, queries=70, dim=32, mask="dense", spread=8.0)
    bias = torch.zeros(2, 70, 70, dtype=torch.bfloat16, device=kernel_device)
    bias[0, :, 40:], bias[1, :, 66] = torch.finfo(bias.dtype).min, 300.0
    inputs.tensors["attn_mask"] = bias.requires_grad_()
    assert_accurate(inputs)


def test_a_deterministic_gradient_of_the_bias_is_summed_in_order():
    def launches(deterministic):
        layouts = input_layouts(SWIN) | {"attn_mask": View.dense("attn_mask", "bfloat16", (6, 144, 144))}
        call = call_of(replace(SWIN, deterministic=deterministic), layouts, Options(mask_gradient=True))
        planned = plan.Backward().plan(call, plan.Backward.config, CARDS["h100"].device)
        return {launch.function.__name__ for launch in planned.launches}

    assert "mask_gradient_kernel" in launches(True) - launches(False)


@pytest.mark.parametrize("card", ["h100", "a100"])
def test_only_a_shared_bias_takes_them_and_no_profile_overrides_that(card):
    def chosen(batch, **options):
        layouts = input_layouts(SWIN) | {"attn_mask": View.dense("attn_mask", "bfloat16", (batch, 6, 144, 144))}
        call = call_of(SWIN.in_pass("forward"), layouts, Options(**options))
        return first_candidate(call, CARDS[card].device)[0].name

    assert chosen(1) == "portable.shared_bias_forward"
    assert "shared_bias" not in chosen(1024) + chosen(1, deterministic=True)
