"""Runs a user's program with flashtune inside every Python process that it starts."""

# Each names the folder that the processes report into. startup/sitecustomize.py knows them too.
TRACE_VARIABLE, SWITCH_VARIABLE = "FLASHTUNE_TRACE_DIR", "FLASHTUNE_RUN_DIR"
