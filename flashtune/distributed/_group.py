"""What the ranks of a process group do together."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, distributed

from ..core.errors import FlashtuneError


class Group:
    def __init__(self, group: Any) -> None:
        if not distributed.is_initialized():
            raise FlashtuneError("flashtune.distributed needs torch.distributed.init_process_group to have been called")
        self._group, self.rank, self.size = group, distributed.get_rank(group), distributed.get_world_size(group)
        if self.rank < 0:
            raise ValueError("this process is not a member of `group`")
        self.members = tuple(distributed.get_process_group_ranks(group or distributed.group.WORLD))

    @contextmanager
    def agreeing(self, *arguments: object) -> Iterator[dict[str, Any]]:
        """The body checks this rank's arguments, and notes in the dict what all ranks must have alike.

        If it raises on one rank, or the dicts differ, every rank raises. Otherwise some would wait for ever.
        NCCL sends only from this rank's GPU. That is the one which holds `arguments`, and need not be the current one.
        """
        gpus = (x.device for x in arguments if isinstance(x, Tensor) and not x.is_cpu)
        where = "cpu" if "cpu:" in distributed.get_backend_config(self._group) else next(gpus, "cuda")
        mine: dict[str, Any] = {}
        try:
            yield mine
        except Exception as error:
            self._gather_json(f"{type(error).__name__}: {error}", where)
            raise
        found = self._gather_json({name: str(value) for name, value in mine.items()}, where)
        for rank, theirs in enumerate(found):
            if isinstance(theirs, str):
                raise ValueError(f"rank {rank} has bad arguments: {theirs}")
        for rank, theirs in enumerate(found):
            for name in found[0] | theirs:
                if (first := found[0].get(name)) != (other := theirs.get(name)):
                    raise ValueError(f"the ranks disagree on {name}: {first} on rank 0, but {other} on rank {rank}")

    def _gather_json(self, mine: object, where: torch.device | str) -> list[Any]:
        """If all ranks hold the same, one collective of digests shows it. `all_gather_object` takes two, and numpy."""

        def gather(values: Sequence[int], dtype: torch.dtype) -> list[list[int]]:
            return torch.stack(self.all_gather(torch.tensor(values, dtype=dtype, device=where))).tolist()

        text = json.dumps(mine).encode()
        digests = gather([len(text), int(hashlib.sha256(text).hexdigest()[:15], 16)], torch.int64)
        if digests == digests[:1] * self.size:
            return [mine] * self.size
        padded = text.ljust(max(length for length, _ in digests))
        return [json.loads(bytes(theirs)) for theirs in gather(list(padded), torch.uint8)]

    def _sendable(self, x: Tensor) -> Tensor:
        """gloo sends only from the host's memory."""
        through_host = x.is_cuda and "cuda:gloo" in distributed.get_backend_config(self._group)
        return (x.cpu() if through_host else x).detach().contiguous()

    def pass_on(self, tensors: Sequence[Tensor], tag: int) -> Callable[[], list[Tensor]]:
        """Start sending to the next rank, and receiving from the one before. The result waits for both."""
        if self.size == 1:
            return lambda: list(tensors)
        sent = [self._sendable(tensor) for tensor in tensors]
        received = [torch.empty_like(tensor) for tensor in sent]
        transfers = [
            distributed.P2POp(move, tensor, None, self._group, tag + index, group_peer=(self.rank + step) % self.size)
            for move, step, moved in ((distributed.isend, 1, sent), (distributed.irecv, -1, received))
            for index, tensor in enumerate(moved)
        ]
        pending = distributed.batch_isend_irecv(transfers)

        def wait() -> list[Tensor]:
            for transfer in pending:
                transfer.wait()
            return [tensor.to(tensors[0].device) for tensor in received]

        return wait

    def all_to_all(self, x: Tensor) -> Tensor:
        """Entry n of the first axis goes to rank n, and that of the result comes from it."""
        sent = self._sendable(x)
        received = torch.empty_like(sent)
        distributed.all_to_all_single(received, sent, group=self._group)
        return received.to(x.device)

    def all_gather(self, x: Tensor) -> list[Tensor]:
        sent = self._sendable(x)
        received = [torch.empty_like(sent) for _ in range(self.size)]
        distributed.all_gather(received, sent, self._group)
        return [tensor.to(x.device) for tensor in received]
