import gc
import os
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import HealthCheck, settings

# Before Ray, boto3 or the hub's client is imported: nothing here may leave the machine.
os.environ |= {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    "AWS_EC2_METADATA_DISABLED": "true",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "RAY_ADDRESS": "local",
}
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=150, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
gc.set_threshold(50_000)  # As the command does.


@pytest.fixture(scope="session", autouse=True)
def private_folders():
    import torch

    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"RAYDEBIAS_CACHE": f"{folder}/cache", "RAYDEBIAS_OUT": f"{folder}/runs"}
        yield


@pytest.fixture(autouse=True)
def own_environment(private_folders):
    """No test finds the searches or the variables that another left, whichever ran before it."""
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, RAYDEBIAS_OUT=f"{folder}/runs"):
        yield


@pytest.fixture(scope="session", autouse=True)
def tiny_siglip():
    """A test that starts another process on photos sets model.names=none."""
    from tests.tiny_siglip import standing_in

    with standing_in():
        yield


@pytest.fixture
def real_data():
    if not os.environ.get("RAYDEBIAS_DATA"):
        pytest.skip("RAYDEBIAS_DATA does not name a folder with real MNIST, CIFAR-10 and BAR")
    return Path(os.environ["RAYDEBIAS_DATA"]).resolve()


def missing(reason):
    """CI installs these things, so there a skip would hide a fault."""
    if os.environ.get("CI"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def installed(program):
    path = shutil.which(program)
    if not path:
        missing(f"{program} is not installed")
    return path


@pytest.fixture(scope="session")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=installed("chromium"))


@pytest.fixture
def browser_page(browser):
    """1280 pixels wide, with empty storage. A script's error, or a request that leaves the file, fails the test."""
    page, faults = browser.new_page(), []
    page.set_default_timeout(30_000)
    page.on("pageerror", lambda error: faults.append(error))
    page.on("request", lambda request: request.url.startswith(("file:", "data:", "blob:")) or faults.append(request))
    yield page
    page.close()
    assert not faults


@pytest.fixture
def pdflatex():
    return installed("pdflatex")


def downloaded(name):
    from huggingface_hub import try_to_load_from_cache

    if not try_to_load_from_cache(f"timm/{name}", "model.safetensors"):
        missing(f"the weights of {name} have not been downloaded")
    return name


@pytest.fixture(scope="session")
def pretrained():
    return downloaded("resnet18.a1_in1k")


@pytest.fixture(scope="session")
def default_backbone():
    return downloaded("vit_small_patch14_reg4_dinov2.lvd142m")


@pytest.fixture(scope="session")
def tiny_vit():
    """For plumbing. Only a test of quality needs real weights."""
    from tests.tiny_vit import NAME

    return NAME
