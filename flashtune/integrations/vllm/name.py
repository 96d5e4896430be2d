"""The name by which a user chooses the back end."""

NAME = "FLASHTUNE"


def backend_name() -> str:
    """vLLM 0.26 has a closed list of names, in which plugins share one."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    return NAME if hasattr(AttentionBackendEnum, "register") else "CUSTOM"
