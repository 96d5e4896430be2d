"""Turns a model into workload settings, one set for each kind of attention call that it makes."""

import importlib.util
import os
import sys
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..core.errors import FlashtuneError
from ..core.problem import PASSES, Problem
from ..worker import Worker, WorkFailed
from .expand import DEFAULTS, Settings, settings_of
from .hub import read_config
from .model_config import BATCH, Config, ModelCalls, assumed_calls, in_latent_form, model_dtype

_RECORDING_SECONDS = 180
_RECORDING_BYTES = 8 * 2**30
# The workload's other keys describe the text's attention, and leave a vision tower or an audio encoder as it is.
_KEYS_FOR_MEDIA = ("dtype", "batch", "deterministic")
_KEYS_WITHOUT_MASK = ("varlen", "page_size", "fp8_cache")
_NO_MASK = "its mask is left out, since a packed batch or a paged or FP8 cache takes none"


def _record_in_worker(config: Config) -> ModelCalls:
    import resource

    os.environ.update(HF_HUB_OFFLINE="1", CUDA_VISIBLE_DEVICES="")
    sys.modules["kernels"] = None  # type: ignore[assignment]  # with it, transformers may load code from the Hub
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    if soft == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_DATA, (_RECORDING_BYTES, hard))
    from .recording.run import record_calls

    return record_calls(config)


def _record(config: Config) -> ModelCalls | str:
    """The calls, or why there are none. A process of its own keeps the model offline, quiet and within bounds."""
    if importlib.util.find_spec("transformers") is None:
        return "transformers is not installed (pip install 'flashtune[hf]')"
    if os.name != "posix":
        return "a model cannot be recorded on Windows"
    try:
        with closing(Worker(__name__)) as worker:
            return worker.call(_RECORDING_SECONDS, _record_in_worker, config)
    except WorkFailed as error:
        return f"building it {error}"


def _calls(model: str, config: Config) -> ModelCalls:
    recorded = _record(config) if "model_type" in config else "it has no model_type"
    if isinstance(recorded, ModelCalls) and (recorded.text or recorded.media):
        return recorded
    reason = recorded if isinstance(recorded, str) else "no attention call was seen in it"
    calls = assumed_calls(config)
    if not (calls.text or calls.media):
        raise FlashtuneError(
            f"the config of model {model!r} does not give its attention heads and their size, and {reason}; "
            "write heads and head_dim in flashtune.yaml instead"
        )
    seen = dict.fromkeys(problem.as_dispatched() for problem in calls.text + calls.media)
    shapes = (str(problem).split(maxsplit=2)[2] + ("" if problem.causal else ", not causal") for problem in seen)
    calls.notes.append(f"only its config.json was read, since {reason}. Assumed: {'; '.join(shapes)}")
    return calls


class Model:
    def __init__(self, name: str, base: Path, notes: list[str]) -> None:
        """`name` may be a path, relative to `base`. What is assumed or left out is added to `notes`."""
        config = read_config(name, base)
        self.name, self.notes, self.dtype, self.calls = name, notes, model_dtype(config), _calls(name, config)
        self.decoding = dict.fromkeys(in_latent_form(config, self.calls.decode or self.calls.assumed_decoding()))
        notes += [f"model {name!r}: {note}" for note in self.calls.notes]

    def settings(self, own: Settings) -> Iterator[Settings]:
        """`own` are the workload's keys, which override the model's."""
        calls = self.calls
        if "step" in own:
            yield from self._steps(own)
            return
        passes = own.get("passes", PASSES if calls.decode else DEFAULTS["passes"])
        for_media = {key: own[key] for key in _KEYS_FOR_MEDIA if key in own} if calls.text else own
        training = [name for name in passes if name != "decode"]
        trains = bool(set(training) - {"forward"})
        for problems, keys in ((calls.text, own), (calls.media, for_media)):
            for problem in dict.fromkeys(problems):
                settings = self._overridden(problem, keys)
                if trains:
                    yield {"dropout": [problem.dropout], **settings, "passes": training}
                if "forward" in passes and (problem.dropout or not trains):
                    yield {**settings, "passes": ["forward"]}
        if "decode" in passes:
            for problem in self.decoding:
                yield {**self._overridden(problem, own), "passes": ["decode"]}

    def _steps(self, own: Settings) -> Iterator[Settings]:
        """A step runs the layers that decode, causally, on its own lengths."""
        for problem in self.decoding:
            if not self.calls.attends_to_media(problem):
                settings = self._overridden(replace(problem, causal=True, mask="none"), {})
                kept = {key: one for key, one in settings.items() if key not in ("batch", "seq_len", "q_len")}
                yield {**kept, **own}

    def _overridden(self, problem: Problem, own: Settings) -> dict[str, Any]:
        crosses = problem in self.calls.text + self.calls.decode and self.calls.attends_to_media(problem)
        recorded = settings_of(replace(problem, dtype=self.dtype, dropout=0.0)) | {"kv_heads": problem.kv_heads}
        if "seq_len" in own and not crosses:
            recorded.pop("q_len", None)
        settings = {key: [value] for key, value in recorded.items()} | dict(own)
        if "batch" in own:  # a model may fold windows into its batch, or take one image at a time
            each, rest = divmod(problem.batch, BATCH)
            settings["batch"] = [problem.batch] if rest else [each * batch for batch in own["batch"]]
        if crosses and "seq_len" in own:
            settings["seq_len"] = [problem.keys]
            if problem.pass_ != "decode":
                settings["q_len"] = own.get("q_len", own["seq_len"])
        if problem.mask != "none" and "mask" not in own and any(any(own.get(key, ())) for key in _KEYS_WITHOUT_MASK):
            settings["mask"] = ["none"]
            self.notes.append(f"model {self.name!r}: {_NO_MASK}")
        return settings
