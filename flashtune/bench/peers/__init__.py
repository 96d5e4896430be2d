"""Other implementations of attention."""

from importlib.util import find_spec

from .contract import Peer
from .flashinfer import FLASHINFER
from .flex import flex
from .packages import installed_peers
from .pytorch import FUSED, UNFUSED


def present_peers() -> dict[str, Peer]:
    flashinfer = FLASHINFER if find_spec("flashinfer") else {}
    return FUSED | {"flex": flex} | installed_peers() | flashinfer | UNFUSED
