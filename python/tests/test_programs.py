"""Whole programs under launchers, up to the interpreter's exit."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from ranks import LIMIT

PROGRAM = str(Path(__file__).with_name("program.py"))
HOSTS = Path(__file__).parents[2] / "benches/compare/hosts.sh"
MANUAL = Path(__file__).parents[2] / "docs/pytorch.md"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
TORCHRUN += ["--local-addr=127.0.0.1"]
RESULTS = ["rank 0 has 3.0", "rank 1 has 3.0"]


def start(*command, **variables):
    environment = {**os.environ, **variables}
    return subprocess.run(
        command, env=environment, capture_output=True, text=True, check=False, timeout=LIMIT
    )


def output_of(process):
    assert process.returncode == 0, process.stderr
    return sorted(process.stdout.splitlines())


def test_spawn(tmp_path):
    assert output_of(start(sys.executable, PROGRAM, "spawn", tmp_path / "store")) == RESULTS


def test_torchrun_and_an_exit_with_calls_unfinished():
    process = start(*TORCHRUN, PROGRAM, "untidy")
    assert output_of(process) == [*RESULTS, "then 6.0", "then 6.0"]


def test_the_program_in_the_manual(tmp_path):
    program = tmp_path / "train.py"
    program.write_text(MANUAL.read_text().split("```python")[1].split("```")[0])
    first, second = output_of(start(*TORCHRUN, program))
    assert first.replace("rank 0", "rank 1") == second and float(first.split()[-1]) < 0.1


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("unisono"), reason="it needs the command on the PATH")
def test_unisono_run_and_an_exception_with_a_call_unfinished():
    process = start("unisono", "run", "-n", "2", sys.executable, PROGRAM, "raise", "unisono://")
    assert process.returncode == 1 and all(it in process.stdout for it in RESULTS)
    assert "KeyError" in process.stderr and "rank 0 aborted the team" in process.stderr


@pytest.mark.slow
@pytest.mark.parametrize("secret", ["same", "of-host-$0"])
def test_two_hosts_need_the_same_secret(secret):
    if not HOSTS.exists() or start(HOSTS, "with", "1", "true").returncode:
        pytest.skip("it needs user namespaces")
    variables = "RANK=$0 WORLD_SIZE=2 MASTER_ADDR=10.77.0.1 MASTER_PORT=29500 UNISONO_SECRET="
    program = ["sh", "-c", f'{variables}{secret} "$@"', "{}", sys.executable, PROGRAM, "untidy"]
    process = start(HOSTS, "with", "2", HOSTS, "each", "2", *program, UNISONO_TIMEOUT="5s")
    if secret == "same":
        assert output_of(process) == [*RESULTS, "then 6.0", "then 6.0"]
    else:
        assert process.stderr.count("UNISONO_SECRET") >= 2, process.stderr
