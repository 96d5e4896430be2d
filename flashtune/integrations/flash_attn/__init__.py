"""The stand-in for flash-attn, and what decides who finds it. The switch installs it."""
