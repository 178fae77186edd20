import pytest
import torch

from raydebias import InputError, train
from raydebias.config.sections import Resources
from raydebias.launch.capacity import this_machine
from raydebias.training import hardware
from tests.helpers import ROOT, cli

MODEL = ROOT / "tests/stored/model-2"


@pytest.fixture
def unusable_cards(monkeypatch):
    """torch counts two cards, and its first kernel truly fails."""
    if torch.cuda.is_available():
        pytest.skip("this machine's GPU works")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)


def test_a_search_that_asks_for_a_gpu_is_refused(unusable_cards):
    with pytest.raises(InputError, match="A GPU was asked for, and torch"):
        train("erm", overrides={"data.max_images": 50, "resources.gpus": 1})


def test_auto_falls_back_to_all_cores_and_says_why(unusable_cards, caplog):
    resources = this_machine("auto", cpus=8).per_trial(Resources())
    assert (resources.slots, resources.gpus, resources.device) == (8, 0, "cpu")
    assert "Using the CPU, since torch" in caplog.text and "Update the driver" in caplog.text


@pytest.mark.parametrize(
    "words",
    [
        ["predict", MODEL, ROOT / "tests/stored/study-2/images", "--device", "cuda"],
        ["evaluate", MODEL, "--data", ROOT / "tests/stored/study-2/images", "--device", "cuda:1"],
        ["audit", "--data", ROOT / "tests/stored/study-2/images", "--device", "cuda"],
    ],
)
def test_a_gpu_that_was_asked_for_is_not_replaced(unusable_cards, words):
    result = cli(*words)
    assert result.exit_code == 2 and "A GPU was asked for, and torch" in result.stderr


@pytest.mark.parametrize(
    ("device", "message"), [("gpu", "auto, cpu, cuda or cuda:N"), ("cuda:2", "only cuda:0 to cuda:1")]
)
def test_a_wrong_device_is_named(unusable_cards, device, message):
    assert message in cli("predict", MODEL, ROOT / "tests/stored/study-2/images", "--device", device).stderr


def test_a_card_that_is_chosen_convolves_in_true_fp32(monkeypatch):
    monkeypatch.setattr(hardware, "_fault", lambda device: None)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    hardware.choose_device("cuda:0")
    assert not torch.backends.cudnn.allow_tf32
