"""flashtune run"""

import importlib.util
import sys

import pytest
import torch
from support import ROOT, python
from torch.testing import assert_close

CHILDREN = """
import multiprocessing, subprocess, sys
from flash_attn import flash_attn_func
import torch

def attend():
    x = torch.ones(1, 4, 1, 8)
    assert flash_attn_func(x, x, x).allclose(torch.nn.functional.scaled_dot_product_attention(x, x, x))

torch.set_num_threads(1)  # OpenMP does not survive a fork
attend()
if len(sys.argv) > 1:
    child = multiprocessing.get_context("fork").Process(target=attend)
    child.start(), child.join()
    subprocess.run([sys.executable, "-m", "torch.distributed.run", __file__], check=True)
    print(*sys.argv[1:])
    sys.exit(7)
"""
FLASH_ATTENTION_2 = """
import torch, transformers
device = "cuda" if torch.cuda.is_available() else "cpu"
transformers.utils.import_utils.is_torch_cuda_available = lambda: True
sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, vocab_size=9)
model = transformers.AutoModel.from_config(config, attn_implementation="flash_attention_2", dtype=torch.float16)
tokens, mask = torch.randint(9, (2, 12)).to(device), (torch.arange(12) >= torch.tensor([[0], [5]])).to(device)
found = model.to(device)(tokens, mask.long()).last_hidden_state[mask]
model.set_attn_implementation("eager")
torch.testing.assert_close(found, model(tokens, mask.long()).last_hidden_state[mask], atol=1e-2, rtol=1e-2)
"""


def run(*arguments, **more):
    return python("-m", "flashtune", "run", "--", sys.executable, *arguments, timeout=200, **more)


def test_children_output_and_exit_status(tmp_path):
    (tmp_path / "train.py").write_text(CHILDREN)
    done = run(tmp_path / "train.py", "--debug", "--help")
    assert (done.returncode, done.stdout) == (7, "--debug --help\n"), done.stderr
    assert done.stderr.endswith("ran 3 attention calls, and passed on 3\n  3: the tensors are not on a GPU\n")


def test_a_program_without_torch_does_not_load_it():
    assert run("-c", "import sys; print('torch' in sys.modules)").stdout == "False\n"


@pytest.mark.skipif(torch.cuda.is_available(), reason="the models are for the CPU and Triton's interpreter")
def test_models_run_unchanged(tmp_path):
    script = ROOT / "tests/support/unchanged_models.py"
    without, switched = python(script, tmp_path / "without"), run(script, tmp_path / "with", interpret=True)
    assert without.stdout.split()[1::2] == ["True"] * 6, without.stderr
    assert switched.stdout.split()[1::2] == ["False"] * 6, switched.stderr
    assert switched.stderr.endswith("flashtune ran 14 attention calls, and passed on 0\n")
    assert_close(torch.load(tmp_path / "with"), torch.load(tmp_path / "without"), atol=1e-4, rtol=1e-3)


@pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="needs transformers")
def test_flash_attention_2_of_transformers():
    done = run("-c", FLASH_ATTENTION_2)
    assert done.returncode == 0 and "flashtune ran 1 attention call," in done.stderr, done.stderr[-3000:]
