"""A look at the data before any search: its faults, and what a shortcut-taking network makes of it."""

import base64
import io
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from raydebias.data import sources
from raydebias.data.dataset import Dataset
from raydebias.errors import RunError
from raydebias.models.choice import chosen_model, describe_model
from raydebias.models.frozen import FrozenBackbone
from raydebias.parallel import World
from raydebias.progress import log
from raydebias.report.render import render
from raydebias.report.summary import FEW_HARD_IMAGES
from raydebias.selection.gce import GceProxy
from raydebias.selection.pick import CLEAR_EVIDENCE
from raydebias.spec.plan import Plan
from raydebias.spec.sections import TrainSpec
from raydebias.store import layout, tables
from raydebias.store.folder import Folder
from raydebias.training.features import encoded
from raydebias.training.hardware import device_for, with_precision
from raydebias.training.session import Session
from raydebias.trials.preparation import data_warnings, describe_data

TOO_FEW_HARD_IMAGES = 20
SHOWN_ON_A_SIDE = 12
SHOWN_IN_ALL = 4000
THUMBNAIL = 112


@dataclass(frozen=True)
class Audit:
    name: str
    about: str
    finding: str
    warnings: list[str]
    counts: list[list[str]]
    faults: dict[str, list[str]]
    sheets: list[dict[str, Any]]


def audit(plan: Plan, out: Folder) -> Audit:
    """Write the page, and a list of every training and validation image that the proxy gets wrong."""
    study = plan.studies[0]
    dataset = sources.prepare(study.data)
    model = chosen_model(study.model, dataset.image_size)
    log.info("Training the bias proxy: %s.", describe_model(model))
    device, inputs = device_for(plan.resources.gpus != 0), dataset
    if model.frozen:
        backbone = FrozenBackbone(model.backbone, tuple(dataset.info["shape"]), model.input_size)
        inputs = encoded(dataset, backbone, with_precision(TrainSpec(), device).precision, device)
    try:
        proxy = GceProxy.fit(Session(inputs, model, World(device)), study.proxy)
    except RunError as error:
        raise RunError(str(error).replace("train.lr", "proxy.lr")) from error
    summary = proxy.summary(dataset)
    copies = dataset.findings.get("duplicates", [])
    found = Audit(
        plan.data_name,
        describe_data(dataset),
        _finding(summary),
        [*data_warnings(dataset), *_cautions(summary)],
        _counts(dataset, proxy),
        {
            "Unreadable files": dataset.findings.get("unreadable", []),
            "Sets of duplicates": [" = ".join(f"{c['name']} ({c['split']})" for c in same) for same in copies],
        },
        [_sheet(dataset, proxy, label) for label in range(len(dataset.classes))],
    )
    out.write(layout.AUDIT, render("audit.html", audit=found))
    columns = ("path", "split", "label", "prediction", "confidence")
    rows = (dict(zip(columns, row, strict=True)) for row in _hard_rows(dataset, proxy))
    out.write(layout.HARD_IMAGES, tables.encode_csv(rows, columns).encode(errors="replace"))
    return found


def _finding(summary: dict[str, Any]) -> str:
    errors = (
        f"The bias proxy gets {summary['hard_train']:,} training and {summary['hard_val']:,} validation images wrong."
    )
    if summary["evidence"] >= CLEAR_EVIDENCE:
        return f"{errors} It is often sure of those errors, which is the sign of a shortcut or of wrong labels."
    if summary["evidence"]:
        return f"{errors} There is a weak sign of a shortcut."
    return f"{errors} It is unsure of those errors: there is no shortcut, or too few images contradict it to tell."


def _cautions(summary: dict[str, Any]) -> list[str]:
    cautions = ["Images that contradict the shortcut may be mislabelled. Check them: debiasing gives them more weight."]
    if min(summary["hard_train"], summary["hard_val"]) < TOO_FEW_HARD_IMAGES:
        cautions.append(
            f"Too few images contradict the shortcut to search on: training and validation need {TOO_FEW_HARD_IMAGES} "
            "each. Collect more like them, or raise data.val_share."
        )
    elif summary["hard_val"] < FEW_HARD_IMAGES:
        cautions.append("Few validation images contradict the shortcut, so the choice between close trials is noisy.")
    return cautions


def _counts(dataset: Dataset, proxy: GceProxy) -> list[list[str]]:
    train = dataset.train.labels
    sides = (train, dataset.val.labels, dataset.unseal_test().labels, train[proxy.hard("train", train)])
    counts = torch.stack([torch.bincount(labels, minlength=len(dataset.classes)) for labels in sides], dim=1)
    rows = [[name, *map(str, row)] for name, row in zip(dataset.classes, counts.tolist(), strict=True)]
    return [["class", "train", "val", "test", "contradicting, in train"], *rows]


def _name(dataset: Dataset, split: str, row: int) -> str:
    return dataset.findings["names"][split][row] if dataset.findings else f"{split} image {row}"


def _hard_rows(dataset: Dataset, proxy: GceProxy) -> list[tuple[str, str, str, str, float]]:
    rows, names = [], dataset.classes
    for split, labels in (("train", dataset.train.labels), ("val", dataset.val.labels)):
        guesses, sureness = proxy.predictions(split), proxy.confidence(split)
        rows += [
            (_name(dataset, split, row), split, names[labels[row]], names[guesses[row]], round(float(sureness[row]), 4))
            for row in proxy.hard(split, labels).nonzero().flatten().tolist()
        ]
    return sorted(rows, key=lambda row: -row[-1])


def _sheet(dataset: Dataset, proxy: GceProxy, label: int) -> dict[str, Any]:
    train, guesses = dataset.train, proxy.predictions("train")
    rows = (train.labels == label).nonzero().flatten()
    rows = rows[proxy.confidence("train")[rows].argsort(descending=True, stable=True)]
    count = min(SHOWN_ON_A_SIDE, max(SHOWN_IN_ALL // 2 // len(dataset.classes), 1))
    sheet: dict[str, Any] = {"name": dataset.classes[label]}
    for side, chosen in (("following", guesses[rows] == label), ("contradicting", guesses[rows] != label)):
        sheet[side] = [
            {
                "name": _name(dataset, "train", row),
                "address": _thumbnail(train.inputs[row]),
                "taken_for": dataset.classes[guesses[row]] if side == "contradicting" else None,
            }
            for row in rows[chosen][:count].tolist()
        ]
    return sheet


def _thumbnail(pixels: Tensor) -> str:
    image = Image.fromarray(pixels.permute(1, 2, 0).numpy())
    image.thumbnail((THUMBNAIL, THUMBNAIL))
    image.save(data := io.BytesIO(), "jpeg", quality=88, subsampling=0)
    return "data:image/jpeg;base64," + base64.b64encode(data.getvalue()).decode()
