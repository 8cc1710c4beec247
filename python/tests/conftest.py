import os

# The parent must not touch CUDA, or its forked ranks could not.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
os.environ["OMP_NUM_THREADS"] = "1"

import pytest
import torch
import torch._dynamo

import unisono  # noqa: F401

pytest.register_assert_rewrite("ranks")


def pytest_configure(config):
    config.addinivalue_line("markers", "cuda: needs a GPU")
    config.addinivalue_line("markers", "slow: starts interpreters, or compiles")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("it needs a GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param
