"""Runs the `distributed_test` suite that ships in PyTorch's wheel, on the CPU.

usage: conformance.py [PATTERN]

The suite decides at its import which tests suit a backend, by the backend's name. It is imported as
for Gloo, so every test that Gloo gets runs here too. One that does not pass is then run with Gloo.
The status is 1 if it passes there, unless `KNOWN` gives the reason.
"""

import collections
import logging
import multiprocessing
import os
import re
import sys
import tempfile
import unittest

os.environ.update(BACKEND="gloo", WORLD_SIZE="3", CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo")
os.environ.update(OMP_NUM_THREADS="1", DISTRIBUTED_TESTS_DEFAULT_TIMEOUT="60")

import torch._dynamo
from torch.testing._internal.common_distributed import DistTestCases
from torch.testing._internal.distributed import distributed_test as suite

import unisono  # noqa: F401

KNOWN = {
    "test_monitored_barrier_gloo(_subgroup|_rank_0_timeout)?": "it expects Gloo's wording",
}


class AlsoGloo(str):
    """A backend's name that takes Gloo's branches in the tests, some of which have no other."""

    def __eq__(self, other):
        return other in ("gloo", str(self))

    __hash__ = str.__hash__


class Suite(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        self._start_processes(multiprocessing.get_context("fork").Process)


def outcome(name, backend):
    suite.BACKEND = AlsoGloo(backend)
    result = unittest.TestResult()
    unittest.TestSuite([Suite(name)]).run(result)
    problems = "".join(text for _, text in result.errors + result.failures)
    return ("failed" if problems else "skipped" if result.skipped else "passed"), problems


def main(pattern=""):
    for feature in ("ddp", "subgroup", "plugin"):
        DistTestCases.backend_feature[feature].add("unisono")
    logging.disable(logging.INFO)
    counts = collections.Counter()
    for name in filter(re.compile(pattern).search, unittest.TestLoader().getTestCaseNames(Suite)):
        ours, problems = outcome(name, "unisono")
        gloos = "passed" if ours == "passed" else outcome(name, "gloo")[0]
        if ours != "passed":
            is_known = any(re.fullmatch(it, name) for it in KNOWN)
            ours = f"{gloos} with Gloo" if gloos != "passed" else "known" if is_known else "FAILED"
        counts[ours] += 1
        if ours not in ("passed", "skipped with Gloo"):
            print(name, ours, problems if ours == "FAILED" else "", flush=True)
    print(f"PyTorch {torch.__version__}:", ", ".join(f"{n} {it}" for it, n in counts.items()))
    return counts["FAILED"] > 0 or counts["passed"] == 0


if __name__ == "__main__":
    # The suite leaves a file behind for each test.
    with tempfile.TemporaryDirectory() as tempfile.tempdir:
        status = main(*sys.argv[1:])
    sys.exit(status)
