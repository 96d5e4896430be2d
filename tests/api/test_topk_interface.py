"""`topk_attention` and `topk_indices` as PyTorch functions: errors, autograd, torch.compile and CUDA graphs."""

import pytest
import torch
from support import randn, recorded

import flashtune
from flashtune import flash_attn_func, topk_attention, topk_indices
from flashtune.api.topk import attend_to_latent
from flashtune.core.errors import FlashtuneError
from flashtune.ops import topk as operators

WHERE = "cuda" if torch.cuda.is_available() else "cpu"


def operands(queries=6, keys=9, dtype=torch.float32, where=WHERE):
    q, k, v = (randn(where, 2, n, heads, 16, dtype=dtype, grad=True) for n, heads in ((queries, 4), *[(keys, 2)] * 2))
    return q, k, v, torch.rand(2, queries, keys, device=where).argsort()[..., :4]


def test_naming_every_key_is_dense_attention(cpu_path):
    q, k, v, _ = operands()
    sinks, blocks = randn(WHERE, 4, dtype=torch.float32), torch.arange(3, device=WHERE).expand(2, 6, 3)
    found = topk_attention(q, k, v, blocks, 0.3, True, block_size=4, sinks=sinks, return_lse=True)
    torch.testing.assert_close(found, flash_attn_func(q, k, v, 0.0, 0.3, True, sinks=sinks, return_lse=True))


def test_gradients_match_finite_differences(cpu_path):
    q, k, v, indices = (tensor[:1, :3] for tensor in operands(keys=3, dtype=torch.float64, where="cpu"))
    sinks = randn("cpu", 4, dtype=torch.float64, grad=True)

    def attend(q, k, v, sinks):
        latent = attend_to_latent(q, k, 16, indices, None) + attend_to_latent(q, k, 8, indices, None).sum()
        return latent, *topk_attention(q, k, v, indices, causal=True, sinks=sinks, return_lse=True)

    assert torch.autograd.gradcheck(attend, (q, k, v, sinks), fast_mode=True)


def test_values_that_share_the_keys_memory_get_their_own_gradient():
    q, k, _, indices = (tensor[:1, :2] for tensor in operands(keys=2))
    shared, copy = k.detach().requires_grad_(), k.detach().clone().requires_grad_()
    found, expected = (torch.autograd.grad(topk_attention(q, k, v, indices).sum(), (k, v)) for v in (shared, copy))
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("is_leaf", [False, True])
def test_a_slice_of_the_keys_gets_its_own_gradient_wherever_that_can_be_seen(is_leaf, cpu_path):
    q, leaf = (randn("cpu", 1, 3, heads, 576, dtype=torch.float64, grad=True) for heads in (2, 1))
    indices, hooked = torch.arange(3).expand(1, 3, 3), []

    def gradients(values_of, holds_v=False):
        k = leaf if is_leaf else leaf * 2
        v = values_of(k)
        loss, wanted = topk_attention(q, k, v, indices).square().sum(), (leaf, *[v] * holds_v)
        del v
        with recorded() as ran:
            return torch.autograd.grad(loss, wanted), "d_v" in ran[0].results

    def with_a_hook(k):
        (v := k[..., :512]).register_hook(hooked.append)
        return v

    (d_k, d_v), _ = gradients(lambda k: k[..., :512].clone(), holds_v=True)
    torch.testing.assert_close(gradients(lambda k: k[..., :512]), ((d_k,), False))
    torch.testing.assert_close(gradients(lambda k: k[..., :512], holds_v=True), ((d_k, d_v), True))
    torch.testing.assert_close((gradients(with_a_hook), hooked), (((d_k,), True), [d_v]))
    of_keys = d_k - (1 if is_leaf else 2) * torch.nn.functional.pad(d_v, (0, 64))
    torch.testing.assert_close(gradients(lambda k: k.detach().requires_grad_()[..., :512]), ((of_keys,), True))


@pytest.mark.parametrize(("batch", "queries", "keys", "topk"), [(0, 2, 3, 1), (1, 0, 3, 1), (1, 2, 0, 1), (1, 2, 3, 0)])
def test_empty_things_give_zeros(batch, queries, keys, topk):
    q, k = randn(WHERE, batch, queries, 2, 16, grad=True), randn(WHERE, batch, keys, 1, 16, grad=True)
    out, lse = topk_attention(q, k, k, q.new_zeros(batch, queries, topk, dtype=torch.int32), return_lse=True)
    assert out.shape == q.shape and lse.isneginf().all()
    assert not any(found.any() for found in (out, *torch.autograd.grad(out.sum(), (q, k))))
    picked = topk_indices(q, k[:, :, 0], q[..., 0], 2, causal=False)
    assert picked.shape == (batch, queries, 2) and (keys or (picked == -1).all())


def test_strided_inputs_give_what_contiguous_ones_do():
    q, k, v, indices = (tensor[:1, :3] for tensor in operands(keys=3))
    strided = (torch.stack([t, t], -1)[..., 1] for t in (q, k, v, indices))
    results = [topk_attention(*given) for given in ((q, k, v, indices), strided)]
    torch.testing.assert_close(*([out, *torch.autograd.grad(out.sum(), (q, k, v))] for out in results))


def test_compressed_keys_are_candidates_once_their_tokens_have_passed(cpu_path):
    q, k, weights = (torch.ones(shape, device=WHERE) for shape in ((1, 10, 1, 16), (1, 2, 16), (1, 10, 1)))
    picked = topk_indices(q, k, weights, 3, compress_ratio=4)
    assert picked.dtype == torch.int32
    assert picked[0].tolist() == [[-1, -1, -1]] * 3 + [[0, -1, -1]] * 4 + [[0, 1, -1]] * 3
    assert topk_indices(q[:, :2], k, weights[:, :2], 2, compress_ratio=4)[0].tolist() == [[0, -1], [0, 1]]


def test_autocast_casts_q_k_and_v(cpu_path):
    q, k, v, indices = operands()
    with torch.autocast(WHERE, torch.bfloat16):
        out = topk_attention(q, k, v.bfloat16(), indices)
    assert torch.equal(out, topk_attention(q.bfloat16(), k.bfloat16(), v.bfloat16(), indices))
    assert torch.autograd.grad(out.sum(), q)[0].dtype == torch.float32


def test_bad_arguments_are_named():
    q, k, v, indices = operands()
    keys, weights = k[:, :, 0], q[..., 0]
    for error, words, call in [
        (TypeError, "indices has dtype", lambda: topk_attention(q, k, v, indices.float())),
        (ValueError, "indices has shape", lambda: topk_attention(q, k, v, indices[:, 1:])),
        (ValueError, "indices has shape", lambda: topk_attention(q, k, v, indices[:, :, None].expand(2, 6, 4, 4))),
        (TypeError, "indices must be", lambda: topk_attention(q, k, v, [0])),
        (ValueError, "block_size is 0", lambda: topk_attention(q, k, v, indices, block_size=0)),
        (ValueError, "sinks has shape", lambda: topk_attention(q, k, v, indices, sinks=weights)),
        (TypeError, "v has dtype", lambda: topk_attention(q, k, v.half(), indices)),
        (ValueError, "k has shape", lambda: topk_indices(q, k, weights, 2)),
        (ValueError, "weights has shape", lambda: topk_indices(q, keys, weights[:, :, :1], 2)),
        (ValueError, "topk is 0", lambda: topk_indices(q, keys, weights, 0)),
        (ValueError, "without weights", lambda: topk_indices(q, keys, weights, 2, block_size=4)),
        (ValueError, "local_blocks is 3", lambda: topk_indices(q, keys, None, 2, local_blocks=3)),
        (TypeError, "key_range has dtype", lambda: topk_indices(q, keys, weights, 2, key_range=indices[..., :2])),
        (ValueError, "key_range has shape", lambda: topk_indices(q, keys, weights, 2, key_range=indices.int())),
    ]:
        with pytest.raises(error, match=words):
            call()


def test_other_derivatives_are_refused(cpu_path):
    q, k, v, indices = operands()
    (d_q,) = torch.autograd.grad(topk_attention(q, k, v, indices).square().sum(), q, create_graph=True)
    with pytest.raises(FlashtuneError, match="differentiated twice"):
        d_q.sum().backward()
    with pytest.raises(FlashtuneError, match="no forward mode"):
        torch.func.jvp(lambda q: topk_attention(q, k, v, indices), (q,), (q,))


def picks_and_attends(q, k, v):
    indices = topk_indices(q, k[:, :, 0], q[..., 0], 4)
    out, lse = topk_attention(q, k, v, indices, return_lse=True)
    return out + topk_attention(
        q, k, k, topk_indices(q[:, :, :2], k[:, :, 0], None, 2, block_size=2), block_size=2
    ), lse


def test_one_compiled_graph_serves_every_length(cpu_path):
    torch.compiler.reset()
    compiled = torch.compile(picks_and_attends, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for length in (7, 9, 20):
            given = operands(length, length)[:3]
            results = [function(*given) for function in (compiled, picks_and_attends)]
            torch.testing.assert_close(*([*r, *torch.autograd.grad(r[0].sum() + r[1].sum(), given)] for r in results))


def test_the_operators_pass_pytorchs_checks(cpu_path):
    q, k, v, indices = operands()
    torch.library.opcheck(operators.ATTENTION, (q, k, v, indices, None, 0, None, True, 1, False))
    torch.library.opcheck(operators.INDEXER, (q.detach(), k.detach()[:, :, 0], None, None, 2, True, 1, 2, 1))


def test_explain_names_the_strategy():
    q, k, v, indices = operands()
    explained = flashtune.explain(topk_attention, q, k, v, indices, deterministic=True).passes
    assert explained["forward"].kernel == "portable.topk_forward" and "topk=4" in explained["forward"].problem
    assert explained["backward"].config["strategy"] == "two_sweeps"
    explained = flashtune.explain(topk_indices, q, k[:, :, 0], q[..., 0], 3).passes
    assert [one.kernel for one in explained.values()] == ["portable.indexer"]


@pytest.mark.gpu
def test_a_cuda_graph_follows_new_inputs():
    given = operands(300, 300, torch.bfloat16)[:3]

    def step():
        out = picks_and_attends(*given)[0]
        return out.detach(), *torch.autograd.grad(out.sum(), given)

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        found = step()
    for tensor in given:
        tensor.detach().normal_()
    graph.replay()
    torch.testing.assert_close(found, step(), atol=0.1, rtol=0.02)


@pytest.mark.gpu
def test_deterministic_gradients_have_the_same_bits_on_every_run():
    q, k, v, indices = operands(2000, 100, torch.bfloat16)
    runs = [torch.autograd.grad(topk_attention(q, k, v, indices, deterministic=True), (q, k, v), q) for _ in range(3)]
    assert all(all(map(torch.equal, runs[0], run)) for run in runs[1:])
