"""The same functions as the module of this name at the top level."""

from flash_attn_interface import *  # type: ignore[import-not-found]  # noqa: F403
