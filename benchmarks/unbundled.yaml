# For benchmarks/tuner_quality.py: 24 problems that the bundled profile lacks.
workloads:
  - {name: short, batch: 24, seq_len: 700, heads: 10, head_dim: 64, causal: true}
  - {name: long, batch: 1, seq_len: 12000, heads: 24, kv_heads: 4, head_dim: 128, causal: true}
  - {name: window, batch: 3, seq_len: 5000, heads: 12, kv_heads: 6, head_dim: 256, causal: true, window: 512}
  - {name: packed, batch: 11, seq_len: 3000, heads: 20, head_dim: 96, causal: true, varlen: true}
  - {name: cross, batch: 6, q_len: 3000, seq_len: 77, heads: 10, head_dim: 64, dtype: float16}
  - {name: fp32, batch: 8, seq_len: 900, heads: 8, head_dim: 64, dtype: float32}
  - {name: bias, batch: 5, seq_len: 1400, heads: 16, head_dim: 64, mask: dense}
  - {name: blocks, batch: 2, seq_len: 6000, heads: 12, head_dim: 128, mask_mod: "abs(query - key) < 700", density: 0.25}
  - {name: deterministic, passes: backward, batch: 3, seq_len: 2500, heads: 12, head_dim: 64, deterministic: true}
  - {name: fp8, passes: forward, batch: 2, seq_len: 7000, heads: 12, head_dim: 128, dtype: fp8}
  - {name: step, passes: forward, step: "1 x 1000:3000 + 40 x 1:5000", heads: 24, kv_heads: 4, head_dim: 128, page_size: 32}
  - {name: decode, passes: decode, batch: 5, seq_len: 20000, heads: 28, kv_heads: 4, head_dim: 128}
  - {name: small-pages, passes: decode, batch: 24, seq_len: 3000, heads: 16, kv_heads: 8, head_dim: 64, page_size: 1}
  - {name: draft, passes: decode, batch: 12, q_len: 6, seq_len: 6000, heads: 16, kv_heads: 4, head_dim: 128, draft: true}
  - {name: latent, passes: decode, batch: 20, seq_len: 5000, heads: 32, kv_heads: 1, head_dim: 576, v_dim: 512}
