"""Runs a user's program with flashtune inside every Python process that it starts."""

# startup/sitecustomize.py knows these too. The first three name the folder that the processes report into.
TRACE_VARIABLE, SWITCH_VARIABLE = "FLASHTUNE_TRACE_DIR", "FLASHTUNE_RUN_DIR"
CLOCK_VARIABLE = "FLASHTUNE_BENCH_DIR"
FLASH_ATTN_VARIABLE = "FLASHTUNE_RUN_FLASH_ATTN"
