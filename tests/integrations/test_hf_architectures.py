"""Each architecture matches eager attention, or is refused before it runs."""

import collections
import copy
import os

import pytest
import torch

transformers = pytest.importorskip("transformers")

from hf_models import gap, record_calls  # noqa: E402
from hf_sweep import ARCHITECTURES, RUNS, compare, logits, pair, small_fields, tiny_model  # noqa: E402

from flashtune.core.errors import FlashtuneWarning  # noqa: E402
from flashtune.hf import enable  # noqa: E402

calls = pytest.fixture(record_calls, name="calls")

KNOWS_SPARSE = hasattr(transformers.masking_utils, "create_compression_mask")
TRICKY = [
    "causal:doge",  # does arithmetic on the mask
    "causal:gemma4_text",  # slices it
    "seq2seq:t5gemma2",  # joins two
    "causal:deepseek_v4",  # asks whether it is a tensor
    "causal:recurrent_gemma",  # carries the padding's states to the real tokens
    "causal:blt",  # pools them with the real tokens
]
REFUSED = {
    "causal:bloom": "computes attention itself",
    "encoder:deberta-v2": "computes attention itself",
    "seq2seq:pegasus_x": "computes attention itself",  # in its encoder only
    "causal:mamba": "no attention layer",
    "causal:deepseek_v32" if not KNOWS_SPARSE else "causal:hy_v4": "sparse attention",
    "seq2seq:switch_transformers": "flashtune cannot run",
}


@pytest.mark.parametrize("architecture", TRICKY)
def test_a_tricky_architecture_matches(calls, monkeypatch, architecture):
    verdict, runs = compare(architecture, monkeypatch)
    assert verdict == "matches" and runs.startswith(", ".join(list(RUNS)[:3])) and calls


@pytest.mark.parametrize("architecture", REFUSED)
def test_a_refusal_comes_first_and_changes_nothing(architecture):
    with torch.device("meta"):
        model = tiny_model(architecture, attn_implementation="eager")
        with pytest.raises(ValueError, match=REFUSED[architecture]):
            tiny_model(architecture, attn_implementation="ftune")
    with pytest.raises(ValueError, match=REFUSED[architecture]):
        enable(model)
    with pytest.raises(ValueError, match=REFUSED[architecture]):
        model.set_attn_implementation("ftune")
    assert {layer.config._attn_implementation for layer in model.modules() if hasattr(layer, "config")} == {"eager"}


@pytest.mark.parametrize("name", ["ftune", {"": "ftune"}])
@torch.no_grad()
def test_transformers_own_setter_prepares_a_model_too(calls, name):
    eager, _ = pair("causal:recurrent_gemma")
    ours = copy.deepcopy(eager)
    ours.set_attn_implementation(name)
    assert gap(logits(ours, "left"), logits(eager, "left")) < 1e-4 and calls


class OwnAttention(torch.nn.Module):
    def forward(self, states):
        return torch.nn.functional.scaled_dot_product_attention(states, states, states)


class Wrapper(transformers.PreTrainedModel):
    """As timm's wrapper: it claims SDPA, and holds another library's layers."""

    config_class = transformers.PreTrainedConfig
    _supports_sdpa = True

    def __init__(self, config):
        super().__init__(config)
        self.inner = OwnAttention()
        self.post_init()


def test_a_wrapper_of_other_layers_is_refused(monkeypatch):
    monkeypatch.setattr(Wrapper, "_can_set_attn_implementation", lambda self: True)
    with pytest.raises(ValueError, match="no attention layer that transformers can switch"):
        enable(Wrapper(transformers.PreTrainedConfig()))
    with pytest.raises(ValueError, match="no attention layer that transformers can switch"):
        Wrapper(transformers.PreTrainedConfig(attn_implementation="ftune"))


def test_a_timm_model_is_refused():
    pytest.importorskip("timm")
    config = transformers.TimmWrapperConfig(architecture="test_vit")
    with pytest.raises(ValueError, match="no attention layer"):
        enable(transformers.AutoModel.from_config(config))
    with pytest.raises(ValueError, match="no attention layer"):
        transformers.AutoModel.from_config(config, attn_implementation="ftune")


@pytest.mark.parametrize("kind", ["llama", "bert"])
def test_heads_that_are_too_wide_are_refused(kind):
    config = transformers.AutoConfig.for_model(kind, hidden_size=1040, num_attention_heads=2, num_hidden_layers=1)
    with pytest.raises(ValueError, match="more than 512 dims"), torch.device("meta"):
        enable(transformers.AutoModel.from_config(config))


def test_one_text_layer_with_its_own_attention_is_refused():
    model = tiny_model("causal:llama")
    model.model.layers[2].self_attn = OwnAttention()
    with pytest.raises(ValueError, match="computes attention itself"):
        enable(model)


@pytest.mark.parametrize("loaded", [False, True])
@torch.no_grad()
def test_an_audio_tower_with_its_own_attention_keeps_it_and_warns(loaded):
    fields = small_fields(transformers.Gemma4Config(audio_config={}))
    build = transformers.AutoModel.from_config
    default = build(transformers.Gemma4Config(**fields)).eval()
    with pytest.warns(FlashtuneWarning, match="Gemma4AudioAttention computes attention itself"):
        config = transformers.Gemma4Config(**fields)
        ours = build(config, attn_implementation="ftune") if loaded else enable(build(config))
    ours.eval().load_state_dict(default.state_dict())
    assert ours.language_model.config._attn_implementation == "ftune"
    assert ours.audio_tower.config._attn_implementation == default.audio_tower.config._attn_implementation
    sound = torch.randn(1, 40, 128), torch.arange(40)[None] < 30
    assert gap(ours.audio_tower(*sound)[0], default.audio_tower(*sound)[0]) < 1e-5


@pytest.mark.skipif(
    "FLASHTUNE_TEST_SWEEP" not in os.environ, reason="set FLASHTUNE_TEST_SWEEP=1 for every architecture"
)
@pytest.mark.filterwarnings("ignore")
def test_every_architecture(calls, capsys):
    verdicts = collections.defaultdict(list)
    for architecture in ARCHITECTURES:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # some default configs name a Hub model
            try:
                verdict, details = compare(architecture, patch)
            except (Exception, pytest.fail.Exception) as error:
                verdict, details = "wrong", repr(error)
        verdicts[verdict].append(f"{architecture}: {details[:200]}")
        calls.clear()
    with capsys.disabled():
        print(f"\ntransformers {transformers.__version__}:", {name: len(found) for name, found in verdicts.items()})
        print(*(f"{name} {line}" for name in ("refused", "untested") for line in verdicts[name]), sep="\n")
    assert not verdicts["wrong"], "\n".join(verdicts["wrong"])
    assert len(verdicts["untested"]) < len(ARCHITECTURES) / 10
