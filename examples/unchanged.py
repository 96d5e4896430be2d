"""A program that knows nothing of flashtune. Try it with `flashtune run --` and with `flashtune trace --` before it."""

import torch
from torch import nn

DEVICE, TOKENS = ("cuda", 4096) if torch.cuda.is_available() else ("cpu", 64)

torch.manual_seed(0)
layer = nn.TransformerEncoderLayer(512, 8, dropout=0.0, batch_first=True, device=DEVICE)
model = nn.TransformerEncoder(layer, 2)
optimiser = torch.optim.AdamW(model.parameters(), 1e-4)
x = torch.randn(4, TOKENS, 512, device=DEVICE)
for step in range(3):
    with torch.autocast(DEVICE, torch.bfloat16):
        loss = (model(x) - x.roll(1, 1)).square().mean()
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    print(f"step {step}: loss {loss.item():.3f}")
