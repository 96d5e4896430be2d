"""Context parallelism."""

import itertools
import random

import pytest
import torch
from support import python

from flashtune.distributed import attention, shard, unshard
from flashtune.distributed._blocks import Pattern
from flashtune.runtime.request import Options


def run_ranks(tmp_path, check, size, backend="gloo", device="cpu", interpret=False):
    """Only Triton's interpreter may need numpy, which PyTorch does not install."""
    without_numpy = "" if interpret or device == "cuda" else "import sys; sys.modules['numpy'] = None\n"
    settings = check, size, backend, device, str(tmp_path / "rendezvous")
    done = python("-c", f"{without_numpy}import context_ranks; context_ranks.start{settings}", interpret=interpret)
    assert done.returncode == 0 and done.stdout.count("passed") == size, done.stdout[-1000:] + done.stderr[-4000:]


@pytest.mark.host
@pytest.mark.parametrize("size", [2, 3, 4])
def test_ranks_match_one_process(tmp_path, size):
    run_ranks(tmp_path, "check_all_in_plain_pytorch", size)


def test_two_ranks_on_the_kernels(tmp_path):
    run_ranks(tmp_path, "check_kernels", 2, device="cuda" if torch.cuda.is_available() else "cpu", interpret=True)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [2, 3])
def test_ring_and_ulysses_over_nccl(tmp_path, size):
    run_ranks(tmp_path, "check_transfers", size, "nccl", "cuda")


@pytest.fixture
def alone(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/rendezvous", rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize(("backends", "expected"), [("cuda:nccl", "meta"), ("cpu:gloo,cuda:nccl", "cpu")])
def test_the_ranks_agree_on_the_device_of_their_tensors(alone, monkeypatch, backends, expected):
    """The meta device stands for a GPU that is not the current one."""

    def all_gather(received, sent, group):
        raise ConnectionError(sent.device.type)

    monkeypatch.setattr(torch.distributed, "get_backend_config", lambda group: backends)
    monkeypatch.setattr(torch.distributed, "all_gather", all_gather)
    x = torch.empty(1, 4, 2, 8, device="meta")
    for arguments in ((x, x, x), (None, x, x)):
        with pytest.raises(ConnectionError, match=expected):
            attention(*arguments)
    with pytest.raises(ConnectionError, match=expected):
        unshard(x)


@pytest.mark.host
def test_shard_can_be_compiled_and_transformed(alone):
    x = torch.randn(2, 4)
    assert torch.equal(torch.compile(shard, fullgraph=True, backend="eager")(x), x)
    assert torch.equal(torch.func.grad(lambda x: shard(x).square().sum())(x), 2 * x)
    assert torch.equal(torch.vmap(lambda x: shard(x, 0))(x), x)


def test_it_needs_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        shard(torch.zeros(1, 4))


def visible(queries, keys, left, right, offsets):
    distance = torch.arange(keys) - (torch.arange(queries)[:, None] + keys - queries)
    seen = ((distance >= -left) | (left < 0)) & ((distance <= right) | (right < 0))
    if offsets:
        document = torch.bucketize(torch.arange(keys), torch.tensor(offsets), right=True)
        seen &= (document == document[:, None]) & (document > 0) & (document < len(offsets))
    return seen.int()


def test_the_blocks_hold_each_visible_score_once():
    draw = random.Random(0)
    for _ in range(300):
        size, queries, is_packed = draw.randint(1, 4), draw.randint(1, 5), draw.random() < 0.5
        keys = queries if is_packed else draw.randint(1, 5)
        left, right = (draw.choice([-1, draw.randint(0, 20)]) for _ in range(2))
        offsets = sorted(draw.choices(range(2 * size * keys + 1), k=draw.randint(1, 6))) if is_packed else None
        pattern = Pattern(size, queries, keys, Options(left=left, right=right), offsets)
        missing = visible(2 * size * queries, 2 * size * keys, left, right, offsets)
        for pair in itertools.product(range(size), repeat=2):
            for block in pattern.blocks(*pair):
                rows, columns = (span.stop - span.start for span in (block.queries, block.keys))
                part = missing[block.first_query :, block.first_key :][:rows, :columns]
                part -= visible(rows, columns, block.left, block.right, block.offsets)
        assert not missing.any(), pattern


def test_causal_work_is_equal_at_every_step():
    pattern = Pattern(8, 4, 4, Options(causal=True), None)
    for step in range(8):
        visits = [list(pattern.blocks(rank, (rank - step) % 8)) for rank in range(8)]
        work = {sum(int(visible(4, 4, b.left, b.right, None).sum()) for b in blocks) for blocks in visits}
        assert work == {32 if step else 36}
