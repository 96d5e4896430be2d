"""flashtune's stand-in for flash-attn 2."""

import pkgutil

from .flash_attn_interface import *  # noqa: F403

__version__ = "2.8.3"
__path__ = pkgutil.extend_path(__path__, __name__)  # noqa: F405 (FlashAttention-4 installs flash_attn.cute)
