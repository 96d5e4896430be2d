"""flashtune run"""

import importlib.util
import os
import signal
import subprocess
import sys

import pytest
import torch
from support import ROOT, environment, python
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
TRANSFORMERS = """
import sys, torch, transformers
device = "cuda" if torch.cuda.is_available() else "cpu"
transformers.utils.import_utils.is_torch_cuda_available = lambda: True
if sys.argv[1] == "flash_attention_2":  # It must not choose flash-attn before it is asked to.
    assert not transformers.utils.is_flash_attn_2_available()
sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, vocab_size=9)
model = transformers.AutoModel.from_config(config, attn_implementation=sys.argv[1], dtype=torch.float16)
tokens, mask = torch.randint(9, (2, 12)).to(device), (torch.arange(12) >= torch.tensor([[0], [5]])).to(device)
found = model.to(device)(tokens, mask.long()).last_hidden_state[mask]
model.set_attn_implementation("eager")
torch.testing.assert_close(found, model(tokens, mask.long()).last_hidden_state[mask], atol=1e-2, rtol=1e-2)
"""
DIFFUSERS = """
import flash_attn, torch
from diffusers import UNet2DConditionModel
from diffusers.models.attention_dispatch import attention_backend, dispatch_attention_fn
from xformers.ops.fmha import flash
assert flash.FLASH_VERSION != flash_attn.__version__ or flash._USE_PT_FLASH_ATTN
x = torch.randn(1, 4, 2, 8)
with attention_backend("flash"):
    found = dispatch_attention_fn(x, x, x)
torch.testing.assert_close(found, dispatch_attention_fn(x, x, x))
"""
# It prints each signal that it gets, until the last.
SIGNALS = """
import signal, sys
wanted = {signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGQUIT}
signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
print(open(sys.argv[1]).read(), flush=True)
while (number := signal.sigwait(wanted)) != signal.SIGUSR2:
    print(number.name, flush=True)
sys.exit(9)
"""
# The signal goes to another thread, so the main one sleeps on, as it does if a signal comes just before its wait.
UNWOKEN = """
import pathlib, signal, sys, threading, time
from flashtune.program.run import run_program

def send():
    while threading.active_count() < 3:  # the relay's thread is the third
        time.sleep(0.01)
    time.sleep(0.5)
    signal.pthread_kill(threading.get_ident(), signal.SIGUSR1)

threading.Thread(target=send).start()
sys.exit(run_program(["sleep", "20"], [], pathlib.Path()))
"""
UNCOLLECTED = """
import gc, types
gc.disable()
import flash_attn.layers.rotary
generators = [one for one in gc.get_objects() if type(one) is types.GeneratorType]
print(sum(one.gi_code.co_filename.endswith(("finder.py", "traceback.py")) for one in generators))
"""
XFORMERS = sorted((ROOT / ".venv-xformers").glob("*"))


def run(*arguments, mode="auto", **more):
    return python("-m", "flashtune", "run", "--flash-attn", mode, "--", sys.executable, *arguments, timeout=200, **more)


def test_children_output_and_exit_status(tmp_path):
    (tmp_path / "train.py").write_text(CHILDREN)
    done = run(tmp_path / "train.py", "--debug", "--help")
    assert (done.returncode, done.stdout) == (7, "--debug --help\n"), done.stderr
    assert done.stderr.endswith("ran 3 attention calls, and passed on 3\n  3: the tensors are not on a GPU\n")


def test_importing_the_stand_in_leaves_no_generator_to_the_collector():
    """Closing one would call the finder's hook, which would leave more, until the memory is full."""
    done = run("-c", UNCOLLECTED)
    assert done.stdout == "0\n", done.stderr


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
@pytest.mark.parametrize(("mode", "name"), [("auto", "flash_attention_2"), ("all", "flash_attention_3")])
def test_transformers_finds_flash_attn_on_request(mode, name):
    done = run("-c", TRANSFORMERS, name, mode=mode)
    assert done.returncode == 0 and "flashtune ran 1 attention call," in done.stderr, done.stderr[-3000:]


@pytest.mark.skipif(not XFORMERS, reason="needs xformers in .venv-xformers/VERSION, where .ci/run puts it")
@pytest.mark.parametrize("xformers", XFORMERS, ids=lambda folder: folder.name)
def test_diffusers_beside_xformers(xformers):
    done = run("-c", DIFFUSERS, PYTHONPATH=f"{xformers}:{environment()['PYTHONPATH']}")
    assert done.returncode == 0 and "flashtune ran 1 attention call," in done.stderr, done.stderr[-3000:]


@pytest.mark.parametrize(
    ("mode", "program", "flag"),
    [
        ("auto", "import flash_attn_interface", "--flash-attn all"),
        ("none", "import flash_attn", "--flash-attn auto"),
        ("auto", "import something_else", None),
    ],
)
def test_a_missing_flash_attn_names_the_flag(mode, program, flag):
    done = run("-c", program, mode=mode)
    assert done.returncode == 1 and (flag in done.stderr if flag else "--flash-attn" not in done.stderr)


def test_sitecustomize_is_the_users(tmp_path):
    program = "import sitecustomize; print(sitecustomize.__file__)"
    assert run("-c", program).stdout == python("-c", program).stdout
    (tmp_path / "sitecustomize.py").write_text("print('once')")
    assert run("-c", program, PYTHONPATH=f"{ROOT}:{tmp_path}").stdout == f"once\nonce\n{tmp_path}/sitecustomize.py\n"


@pytest.fixture
def start(tmp_path):
    """Starts SIGNALS in a session of its own, with a terminal and with a pipe as `<(echo config)` gives."""
    (keyboard, terminal), (config, writer), started = os.openpty(), os.pipe(), []
    os.write(writer, b"config"), os.close(writer)

    def start(command):
        words = [sys.executable, "-m", "flashtune", command, "--", sys.executable, "-c", SIGNALS, f"/dev/fd/{config}"]
        more = {"stdin": terminal, "stdout": subprocess.PIPE, "pass_fds": [config], "cwd": tmp_path, "text": True}
        started.append(subprocess.Popen(["setsid", "--ctty", *words], env=environment(), **more))
        assert started[0].stdout.readline() == "config\n"
        return started[0], keyboard

    yield start
    with started[0] as wrapper:
        wrapper.kill()
    os.close(keyboard), os.close(terminal), os.close(config)


@pytest.mark.parametrize("command", ["run", "trace"])
def test_each_signal_arrives_once_and_descriptors_stay_open(start, command):
    wrapper, keyboard = start(command)
    cases = [(os.kill, name) for name in ("SIGUSR1", "SIGHUP", "SIGINT", "SIGTERM")]
    cases += [(os.killpg, "SIGUSR1"), (lambda *_: os.write(keyboard, b"\x03"), "SIGINT"), (os.killpg, "SIGTERM")]
    for send, name in cases:
        send(wrapper.pid, getattr(signal, name))
        assert wrapper.stdout.readline() == f"{name}\n"
    wrapper.send_signal(signal.SIGUSR2)
    assert "SIG" not in wrapper.stdout.read() and wrapper.wait() == 9


def test_a_signal_is_passed_on_while_the_main_thread_sleeps():
    assert python("-c", UNWOKEN).returncode == 128 + signal.SIGUSR1


def test_killing_the_wrapper_leaves_no_program_behind(start):
    wrapper, _ = start("run")
    wrapper.send_signal(signal.SIGUSR1)
    assert wrapper.stdout.readline() == "SIGUSR1\n"
    wrapper.kill()
    # The pipe ends only when the program has. Until then it may report that its terminal has hung up.
    assert "SIGHUP\n".startswith(wrapper.communicate(timeout=60)[0])
