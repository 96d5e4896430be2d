"""Trains two small models that need more than attention's gradient.

MeanFlow (Geng et al., arXiv 2505.13447) learns to turn noise into data in one step, and its target holds a JVP of the
model. A critic with the R1 penalty (Mescheder et al., arXiv 1801.04406) is trained on the norm of its own gradient.
"""

import argparse
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

import flashtune

WIDTH, HEADS = 64, 2
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Unflatten(-1, (3, HEADS, -1)))
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.SiLU(), nn.Linear(2 * WIDTH, WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.out(flashtune.flash_attn_qkvpacked_func(self.qkv(x)).flatten(-2))
        return x + self.mlp(x)


def transformer(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, WIDTH), Block(), Block(), nn.Linear(WIDTH, outputs)).to(DEVICE)


def clouds(batch: int, points: int) -> Tensor:
    """Each sample is a tight cloud of points in the plane, so a point's neighbours say where it belongs."""
    return torch.randn(batch, 1, 2, device=DEVICE) + 0.1 * torch.randn(batch, points, 2, device=DEVICE)


def mean_flow_loss(model: nn.Module, data: Tensor) -> Tensor:
    """The model gives the mean velocity u from time r to time t, which must equal v - (t - r) du/dt."""
    r, t = torch.rand(2, len(data), 1, 1, device=DEVICE).sort(0).values.repeat(1, 1, data.shape[1], 1)
    velocity = torch.randn_like(data) - data
    inputs = torch.cat([data + t * velocity, r, t], -1)
    rates = torch.cat([velocity, torch.zeros_like(r), torch.ones_like(t)], -1)
    u, du_dt = torch.func.jvp(model, (inputs,), (rates,))[:2]
    errors = (u - (velocity - (t - r) * du_dt).detach()).square().mean((1, 2))
    return (errors / (errors.detach() + 1e-3)).mean()  # the paper's adaptive weights


def critic_loss(model: nn.Module, data: Tensor) -> Tensor:
    """The model tells clouds from noise, and pays for the slope of its verdict on the clouds."""
    real, fake = (model(x).mean((1, 2)) for x in (data.requires_grad_(), torch.randn_like(data)))
    (slope,) = torch.autograd.grad(real.sum(), data, create_graph=True)
    return (functional.softplus(-real) + functional.softplus(fake) + slope.square().sum((1, 2))).mean()


def one_step_spread(model: nn.Module, points: int) -> float:
    """How wide the clouds are that one step makes from noise. Real ones have 0.1, and noise has 1."""
    noise = torch.randn(64, points, 2, device=DEVICE)
    times = torch.tensor([0.0, 1.0], device=DEVICE).expand_as(noise)
    return (noise - model(torch.cat([noise, times], -1))).std(1).mean().item()


def accuracy(model: nn.Module, points: int) -> float:
    """How often the critic ranks a cloud above noise."""
    data = clouds(64, points)
    return (model(data).mean((1, 2)) > model(torch.randn_like(data)).mean((1, 2))).float().mean().item()


def train(model: nn.Module, loss_of: Callable[[nn.Module, Tensor], Tensor], steps: int, points: int) -> None:
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of(model, clouds(32, points)).backward()
        optimizer.step()


def main(steps: int, points: int) -> None:
    torch.manual_seed(0)
    for title, model, loss_of, judge in (
        ("MeanFlow, spread of one-step samples", transformer(4, 2), mean_flow_loss, one_step_spread),
        ("R1 critic, accuracy", transformer(2, 1), critic_loss, accuracy),
    ):
        before = judge(model, points)
        train(model, loss_of, steps, points)
        print(f"{title}: from {before:.2f} to {judge(model, points):.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--points", type=int, default=32, help="the tokens of a sample")
    main(**vars(parser.parse_args()))
