# What `flashtune tune` and `flashtune bench` run. Lists multiply out. docs/workloads.md has every key.
workloads:
  - name: llama-3-8b
    passes: [forward, backward]
    dtype: bfloat16
    batch: 4
    heads: 32
    kv_heads: 8                 # default: heads
    head_dim: 128
    seq_len: [2048, 8k]         # k is 1,024
    causal: true                # also: window, dropout, softcap, alibi, sinks, varlen, mask, mask_mod

  - name: llama-3-8b-serving
    passes: decode              # seq_len is now the length of the cache
    batch: [1, 32]
    heads: 32
    kv_heads: 8
    head_dim: 128
    seq_len: [2k, 16k]
    page_size: [none, 16]

  - name: gpt2
    batch: [8, 32]
    heads: 12
    head_dim: 64
    seq_len: 1024
    causal: true
    dropout: 0.1

  # Or take the shapes from a model: a hub name, a folder or a config.json.
  # - model: openai-community/gpt2
  #   batch: [8, 32]

  # A serving engine's step over pages: count x queries:keys of each kind of sequence.
  # - model: openai-community/gpt2
  #   step: 1 x 512:1024 + 63 x 1:1024

tune:
  budget: 5m                    # stop then; the next run goes on where this one ended
