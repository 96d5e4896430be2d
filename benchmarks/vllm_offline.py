"""Starts a vLLM engine in this process, and keeps it off the network. Import this before vLLM."""

import os
import tempfile
from typing import Any

# By default vLLM reports usage, and finds its own address by opening a socket towards a public one.
os.environ.update(
    VLLM_HOST_IP="127.0.0.1",
    VLLM_LOOPBACK_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    NCCL_SOCKET_IFNAME="lo",
    NCCL_IB_DISABLE="1",
    NCCL_RAS_ENABLE="0",
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    TVM_FFI_DISABLE_TORCH_C_DLPACK="1",
)


def start_engine(model: str, **arguments: Any) -> Any:
    """`model` is a folder. By default it needs no tokenizer."""
    from vllm import LLM
    from vllm.v1.executor.uniproc_executor import UniProcExecutor

    store = os.path.join(tempfile.mkdtemp(dir=model), "store")  # torch's TCP store would listen on every interface
    UniProcExecutor._distributed_args = lambda self: (f"file://{store}", 0, 0)
    return LLM(model, **{"skip_tokenizer_init": True} | arguments)
