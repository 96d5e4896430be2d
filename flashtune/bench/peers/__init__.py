"""Other implementations of attention."""

from importlib.util import find_spec

from .contract import Peer
from .flashinfer import FLASHINFER
from .flex import flex
from .packages import installed_peers
from .pytorch import FUSED, UNFUSED
from .sparse import sparse_peers
from .wide import wide_peers


def present_peers(with_topk: bool = False) -> dict[str, Peer]:
    """Those that run only problems with top-k indices are listed only `with_topk`."""
    flashinfer = FLASHINFER if find_spec("flashinfer") else {}
    sparse = sparse_peers() if with_topk else {}
    return FUSED | {"flex": flex} | installed_peers() | flashinfer | wide_peers() | sparse | UNFUSED
