"""Stand-ins for the peers' packages, with their names and arguments, that compute attention in plain PyTorch."""

import os

import torch

import flashtune

calls = []  # which package was called, and whether it was asked to be deterministic


def _attend(package, function, *tensors, deterministic=False, **options):
    if tensors[0].shape[-1] == 72:  # as FA3 does where its build lacks the kernel
        os.write(2, b"CUDA error: no kernel image is available\n")
        os._exit(1)
    calls.append((package, deterministic))
    if (qv := options.pop("q_v" if package == "xformers" else "qv", None)) is not None:
        q, k, v = tensors
        tensors = torch.cat([qv, q], -1), torch.cat([v, k], -1), v
    return function(*tensors, **options)


def flash_attn_func(package, q, k, v, *, causal, window_size, softcap, deterministic=False, **descales):
    assert all(size is None or size >= 0 for size in window_size) if package == "fa4" else None not in window_size
    window = [-1 if size is None else size for size in window_size]
    options = {"causal": causal, "window_size": window, "softcap": softcap, "deterministic": deterministic}
    if "learnable_sink" in descales:
        assert package == "fa4"
        options["sinks"] = descales.pop("learnable_sink").float()
    out = _attend(package, flashtune.flash_attn_func, q, k, v, **options, **descales)
    return (out, None) if package == "fa4" else out


def flash_attn_varlen_func(package, q, k, v, *, window_size, **options):
    """FA4's fourth argument is not `cu_seqlens_q`, so the rest must come by name."""
    assert options["cu_seqlens_k"] is not None
    window = [-1 if size is None else size for size in window_size]
    return _attend(package, flashtune.flash_attn_varlen_func, q, k, v, window_size=window, **options)


def flash_attn_with_kvcache(package, q, k, v, **options):
    assert ("page_table" if package == "fa2" else "block_table") not in options
    options.setdefault("block_table", options.pop("page_table", None))
    if "q_descale" in options:
        assert options.pop("cache_seqlens") is options.pop("block_table") is None
        return _attend(package, flashtune.flash_attn_func, q, k, v, **options)
    if "cu_seqlens_q" in options:
        options |= {"seqused_k": options.pop("cache_seqlens"), "cu_seqlens_k": None, "max_seqlen_k": 0}
        return _attend(package, flashtune.flash_attn_varlen_func, q, k, v, **options)
    return _attend(package, flashtune.flash_attn_with_kvcache, q, k, v, **options)


def get_mla_metadata(package, cache_seqlens, rows_for_each_kv_head, kv_heads):
    return (rows_for_each_kv_head, kv_heads), None


def flash_mla_with_kvcache(package, q, cache, table, lengths, v_dim, schedule, splits, *, causal):
    assert schedule == (q.shape[1] * q.shape[2], 1) and splits is None
    options = {"block_table": table, "cache_seqlens": lengths, "causal": causal}
    return _attend(package, flashtune.flash_attn_with_kvcache, q, cache, cache[..., :v_dim].clone(), **options), None


def _fwd(q, k, v, *, is_causal, window_size_left, window_size_right, seqused_k=None, page_table=None, **options):
    options.pop("num_splits", None)
    options |= {"causal": is_causal, "window_size": (window_size_left, window_size_right)}
    if seqused_k is not None and "cu_seqlens_q" in options:
        assert options["cu_seqlens_k"] is None
        function, options = flashtune.flash_attn_varlen_func, options | {"seqused_k": seqused_k}
        options["block_table"] = page_table
    elif seqused_k is not None:
        function, options = flashtune.flash_attn_with_kvcache, options | {"cache_seqlens": seqused_k}
        options["block_table"] = page_table
    else:
        function = flashtune.flash_attn_varlen_func if "cu_seqlens_q" in options else flashtune.flash_attn_func
    return _attend("xformers", function, q, k, v, **options), torch.empty(0), None, None


def _bwd(d_out, q, k, v, out, lse, dq, dk, dv, **options):
    leaves = [tensor.detach().requires_grad_() for tensor in (q, k, v)]
    with torch.enable_grad():
        gradients = torch.autograd.grad(_fwd(*leaves, **options)[0], leaves, d_out)
    for target, gradient in zip((dq, dk, dv), gradients, strict=True):
        target.copy_(gradient)


def register_fa3_operators():
    for name, function in (("fwd", _fwd), ("bwd", _bwd)):
        setattr(torch.ops.flash_attn_3, name, type(name, (), {"default": staticmethod(function)}))


def _module(package, *functions):
    bound = (f"{name} = functools.partial(stand_in_peers.{name}, {package!r})" for name in functions)
    return "\n".join(["import functools, stand_in_peers", *bound])


_TRAINING, _MLA = ("flash_attn_func", "flash_attn_varlen_func"), ("get_mla_metadata", "flash_mla_with_kvcache")
FILES = {
    "fa2": {"flash_attn/__init__.py": _module("fa2", *_TRAINING, "flash_attn_with_kvcache")},
    "fa3": {"flash_attn_interface.py": _module("fa3", *_TRAINING, "flash_attn_with_kvcache")},
    "fa4": {"flash_attn/cute/__init__.py": _module("fa4", *_TRAINING)},
    "xformers": {
        "xformers/__init__.py": "",
        "xformers/ops.py": "import stand_in_peers; stand_in_peers.register_fa3_operators()",
    },
    "sglang": {
        "sgl_kernel/__init__.py": "",
        "sgl_kernel/flash_attn.py": _module("sglang", "flash_attn_varlen_func", "flash_attn_with_kvcache"),
        "sgl_kernel/flash_mla.py": _module("sglang", *_MLA),
    },
    "flash_mla": {"flash_mla/__init__.py": _module("flash_mla", *_MLA)},
    "broken fa3": {"flash_attn_interface.py": "raise ImportError('undefined symbol: _ZN3c10')"},
    "xformers without fa3": {"xformers/__init__.py": "", "xformers/ops.py": ""},
}
