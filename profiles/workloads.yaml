# What the bundled profile was tuned for. Only measurements are bundled. From the repository's root, this renews them
# for the card that is present and the installed Triton:
#   FLASHTUNE_PROFILE_DIR=profiles flashtune tune --config profiles/workloads.yaml
workloads:
  # The benchmark suites.
  - {name: sweep, batch: 16, seq_len: 1k, heads: 32, head_dim: 64, causal: [false, true]}
  - {name: sweep, batch: 4, seq_len: 4k, heads: 32, head_dim: 64, causal: [false, true]}
  - {name: sweep, batch: 1, seq_len: 16k, heads: 32, head_dim: 64, causal: [false, true]}
  - {name: sweep, batch: 16, seq_len: 1k, heads: 16, head_dim: 128, causal: [false, true]}
  - {name: sweep, batch: 4, seq_len: 4k, heads: 16, head_dim: 128, causal: [false, true]}
  - {name: sweep, batch: 1, seq_len: 16k, heads: 16, head_dim: 128, causal: [false, true]}
  - &llama {name: llama-3-8b, batch: 4, seq_len: 4k, heads: 32, kv_heads: 8, head_dim: 128, causal: true}
  - {<<: *llama, dropout: 0.1}
  - {<<: *llama, window: 1024}
  - {<<: *llama, softcap: 30}
  - {<<: *llama, mask: keys}
  - {<<: *llama, varlen: true}
  - {<<: *llama, passes: decode, batch: 1, seq_len: [4k, 32k, 128k]}
  - {<<: *llama, passes: decode, batch: 8, seq_len: 8k, page_size: [none, 16], fp8_cache: [false, true]}
  - {<<: *llama, passes: decode, batch: [8, 64], seq_len: 2k}
  - {name: mla, batch: 2, seq_len: 4k, heads: 32, head_dim: 192, v_dim: 128, causal: true}
  - {name: wide, passes: [forward, backward, decode], batch: 1, seq_len: 8k, heads: 8, kv_heads: 2, head_dim: 512, causal: true}
  - {name: dit, batch: 8, seq_len: 4k, heads: 16, head_dim: 72}
  - {name: swin, batch: 4096, seq_len: 49, heads: 6, head_dim: 32}
  - {name: mqa, passes: decode, batch: 4, seq_len: 32k, heads: 16, kv_heads: 1, head_dim: 128}
  - {name: mha, passes: decode, batch: 16, seq_len: 4k, heads: 32, head_dim: 128}
  - {name: latent, passes: decode, batch: 64, seq_len: 4k, heads: [16, 128], kv_heads: 1, head_dim: 576, v_dim: 512, page_size: 64}
  - {name: fp8, passes: forward, batch: 2, seq_len: 8k, heads: 16, head_dim: 128, dtype: fp8, causal: true}
  - {name: step, passes: forward, step: "1 x 2048:4096 + 63 x 1:4096", heads: 32, kv_heads: 8, head_dim: 128, page_size: 16}
  - {name: fp32, batch: 8, seq_len: 1k, heads: 12, head_dim: 64, dtype: float32}

  # Common models.
  - {name: gpt2, batch: 16, seq_len: 1k, heads: 12, head_dim: 64, causal: true, dtype: float16}
  - {name: whisper-large, batch: 8, seq_len: 1500, heads: 20, head_dim: 64, dtype: float16}
  - {name: phi-2, batch: 4, seq_len: 2k, heads: 32, head_dim: 80, causal: true, dtype: float16}
  - {name: qwen2.5-7b-of-four, batch: 1, seq_len: 30000, heads: 7, kv_heads: 1, head_dim: 128, causal: true}
  - {<<: *llama, batch: 1, seq_len: [512, 2k]}
  - {<<: *llama, batch: 2, seq_len: 8k}
  - {<<: *llama, dtype: float16}
  - {<<: *llama, passes: backward, deterministic: true}
  - {<<: *llama, passes: decode, batch: 8, seq_len: 8k, q_len: [4, 16]}
  - {name: llama-3.2-1b, passes: [forward, backward, decode], batch: [1, 8], seq_len: 4k, heads: 32, kv_heads: 8, head_dim: 64, causal: true}
  - {name: gpt2, batch: 16, seq_len: 1k, heads: 12, head_dim: 64, causal: true, dropout: 0.1}
  - {name: bert-base, batch: 64, seq_len: 512, heads: 12, head_dim: 64, mask: keys, dropout: [0, 0.1]}
  - {name: vit-base, batch: 128, seq_len: 197, heads: 12, head_dim: 64}
  - {name: vit-base, batch: 64, seq_len: 197, heads: 12, head_dim: 64, dtype: float32}
  - {name: swin, batch: 1024, seq_len: 49, heads: 6, head_dim: 32, dtype: float32}
  - {name: gpt2, batch: 8, seq_len: 1k, heads: 12, head_dim: 64, causal: true, dtype: float32}
  - {name: t5-base, batch: 16, seq_len: 512, heads: 12, head_dim: 64, mask: dense}
  - {name: phi-3-mini, passes: [forward, backward, decode], batch: 2, seq_len: 4k, heads: 32, head_dim: 96, causal: true}
  - {name: gemma-3-4b, passes: [forward, backward, decode], batch: 2, seq_len: 4k, heads: 8, kv_heads: 4, head_dim: 256, causal: true}
