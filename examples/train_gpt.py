"""Train a small GPT on the bytes of Python's standard library, with flashtune or with standard attention."""

import argparse
import sysconfig
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

from flashtune import flash_attn_qkvpacked_func


def fused(qkv: Tensor) -> Tensor:
    return flash_attn_qkvpacked_func(qkv, causal=True)


def standard(qkv: Tensor) -> Tensor:
    q, k, v = qkv.permute(2, 0, 3, 1, 4)
    future = torch.ones(q.shape[2], q.shape[2], dtype=torch.bool, device=q.device).triu(1)
    scores = (q @ k.mT * q.shape[-1] ** -0.5).masked_fill(future, float("-inf"))
    return (scores.softmax(-1) @ v).transpose(1, 2)


class Block(nn.Module):
    def __init__(self, width: int, attend: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.attend, self.out = attend, nn.Linear(width, width)
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Unflatten(-1, (3, -1, 64)))
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.out(self.attend(self.qkv(x)).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, width: int, layers: int, attend: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.embed = nn.Embedding(256, width)
        self.layers = nn.Sequential(
            *(Block(width, attend) for _ in range(layers)), nn.LayerNorm(width), nn.Linear(width, 256)
        )

    def forward(self, tokens: Tensor) -> Tensor:
        rates = torch.logspace(0, -4, self.embed.embedding_dim // 2, device=tokens.device)
        angles = torch.arange(tokens.shape[1], device=tokens.device)[:, None] * rates
        return self.layers(self.embed(tokens) + torch.cat([angles.sin(), angles.cos()], -1))


def train(attend: Callable[[Tensor], Tensor], steps: int, batch: int, tokens: int, width: int = 256) -> list[float]:
    """The loss of each step."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    text = b"".join(path.read_bytes() for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
    windows = torch.frombuffer(bytearray(text), dtype=torch.uint8).to(device).unfold(0, tokens + 1, 1)
    torch.manual_seed(0)
    model = GPT(width, 4, attend).to(device)
    optimiser, losses = torch.optim.AdamW(model.parameters(), 1e-3), []
    for _ in range(steps):
        sample = windows[torch.randint(len(windows), (batch,))].long()
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = nn.functional.cross_entropy(model(sample[:, :-1]).flatten(0, 1), sample[:, 1:].flatten())
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--standard", action="store_true", help="use standard attention")
    for option, default in (("--steps", 200), ("--batch", 16), ("--tokens", 512)):
        parser.add_argument(option, type=int, default=default)
    given = parser.parse_args()
    curve = train(standard if given.standard else fused, given.steps, given.batch, given.tokens)
    for step in range(len(curve) - 1, -1, -20)[::-1]:
        print(f"step {step + 1}: loss {curve[step]:.3f}")
