# Every key of the first release. Never change this file: it must open in every later one.
workloads:
  - name: training
    passes: [forward, backward]
    dtype: fp16
    batch: 2
    heads: 8
    kv_heads: 2
    head_dim: 192
    v_dim: 128
    seq_len: 1k
    q_len: 512
    causal: true
    window: [none, 256]
    dropout: 0.1
    softcap: 30
    alibi: true
    sinks: true
    varlen: true
    deterministic: true
  - {passes: forward, heads: 8, head_dim: 64, seq_len: 512, mask: [keys, dense], window: {left: 10, right: 20}}
  - {passes: [backward, decode], heads: 8, head_dim: 128, seq_len: 8k, causal: true, page_size: 16, fp8_cache: true}
tune:
  budget: 90s
  exhaustive: false
