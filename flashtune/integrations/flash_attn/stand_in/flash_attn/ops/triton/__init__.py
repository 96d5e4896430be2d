"""Of flash-attn's operations, only the rotary embedding."""
