"""Selective checkpointing decides by operator what to save, and its policies list PyTorch's attention operators."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch.utils._python_dispatch import _get_current_dispatch_mode_stack


@contextmanager
def posing_as(operator: Any, *arguments: Any) -> Iterator[None]:
    """Meanwhile, a policy is asked about this call of PyTorch's in place of flashtune's operator."""

    def ask(policy: Callable[..., Any], context: Any, asked: Any, *args: Any, **kwargs: Any) -> Any:
        is_ours = getattr(asked, "namespace", "") == "flashtune"
        return policy(context, operator, *arguments) if is_ours else policy(context, asked, *args, **kwargs)

    with ExitStack() as undo:
        for mode in _get_current_dispatch_mode_stack():
            if policy := getattr(mode, "policy_fn", None):
                undo.callback(setattr, mode, "policy_fn", policy)
                mode.policy_fn = partial(ask, policy)  # type: ignore[attr-defined]
        yield
