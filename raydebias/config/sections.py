"""The sections of a space file that do not depend on the method, as written and once `auto` is resolved."""

import contextlib
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    FiniteFloat,
    TypeAdapter,
    ValidationError,
    model_validator,
)

Objective = Literal["blind", "worst_group", "group_mean", "accuracy", "target"]
GROUP_OBJECTIVES = ("worst_group", "group_mean")
IDS_OUTSIDE_TABLES = ("folder", "prefix", "patientid", "studyinstanceuid")
Seed = Annotated[int, Field(ge=0, le=2**31)]
# `enough_folds` is the validation split where that has enough conflicts, and else as many folds as hold enough.
# `val_or_fold` is the same with one fold at most.
ScoredOn = Literal["val", "one_fold", "all_folds", "enough_folds", "val_or_fold"]
BY_CONFLICTS = ("enough_folds", "val_or_fold")
LONE_FOLD_OF = 3


class Settings(BaseModel):
    """Base of every section and of each method's Config.

    Fields are checked one at a time, so that any draw from valid ranges is a valid config.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)


def _check_bias_ratio(value: float) -> float:
    if 0.1 <= value <= 1:
        return value
    share = value / 100 if value > 1 else value
    message = "this is the share of images that follow the shortcut, from 0.1 to 1."
    if 0 < share <= 1:
        message += f" Did you mean {max(share, 1 - share):g}?"
    raise ValueError(message)


def _check_source(value: object) -> object:
    if value in (None, ""):
        raise ValueError("this space needs your data: add --data PATH")
    return value


def _check_root(value: str) -> str:
    if "://" in value:
        raise ValueError("benchmarks are read from a disk. For a folder in a bucket, give its address as --data")
    return value


def _tidy_levels(value: object) -> object:
    """[low, high] becomes one plain value, such as `0 to 80`."""
    if value in ("auto", "full"):
        return value
    ends = value.split(" to ") if isinstance(value, str) else value
    with contextlib.suppress(ValidationError):
        low, high = TypeAdapter(tuple[FiniteFloat, FiniteFloat]).validate_python(ends)
        if low < high:
            return f"{low:.10g} to {high:.10g}"
    raise ValueError("expected auto, full, or the values for black and white, as in [0, 80]")


def is_none(value: object) -> bool:
    """Whether a setting is turned off. Left unset, it is found."""
    return isinstance(value, str) and value.casefold() == "none"


class DataSpec(Settings):
    source: Annotated[str, BeforeValidator(_check_source)] = Field(
        "colored-digits", description="A benchmark's name, or a path"
    )
    root: Annotated[str, AfterValidator(_check_root)] = Field(
        "~/data", min_length=1, description="Where a benchmark's files are"
    )
    bias_ratio: Annotated[float, AfterValidator(_check_bias_ratio)] = Field(
        0.99, description="Share of training images that follow the shortcut"
    )
    label_noise: float = Field(0.0, ge=0, lt=1, description="Share of wrong training and validation labels")
    max_images: int | None = Field(None, ge=20, description="Use at most this many images of each split")
    seed: Seed = Field(0, description="Seed of the splits, the bias and the noise")
    corruptions: int = Field(
        1, ge=1, le=2, description="corrupted-cifar10's set: weather and colour, or noise and blur"
    )
    planted_ratio: Annotated[float, AfterValidator(_check_bias_ratio)] | None = Field(
        None, description="Leave own images out of training until this share follows the bias column"
    )
    image_size: int | None = Field(None, ge=8, le=1024, description="Side of own images; by default theirs")
    max_image_size: int = Field(224, ge=8, le=1024, description="The most that the default side can be")
    resize: Literal["squash", "crop"] = Field("squash", description="crop is the backbone's own resize and centre crop")
    split_rule: Literal["hash", "stratified"] = Field(
        "hash", description="By each picture alone, or an exact share of each class"
    )
    val_share: float = Field(0.15, gt=0, lt=0.5, description="Cut from training where there is no validation split")
    test_share: float = Field(0.15, gt=0, lt=0.5, description="Cut from training where there is no test split")
    skip_unreadable: bool = Field(False, description="Leave unreadable images out instead of refusing the data")
    skip_unlabelled: bool = Field(False, description="Leave rows with a blank label out instead of refusing the data")
    layout: Literal["auto", "folders", "class_folders", "split_folders", "site_folders"] = Field(
        "auto", description="Pass over label files, and perhaps say what the first folders are"
    )
    corrections: str | None = Field(None, description="A CSV of changed labels, bias marks and images to exclude")
    target_images: str | None = Field(
        None, description="A label file or class folders from where the model will be used, to train and select on"
    )
    patch_kinds: str | None = Field(None, description="A file from the audit's page: which patches are the subject")
    descriptions: str | None = Field(None, description="A table of label,description, where names say too little")
    image_folder: str | None = Field(None, description="Where a label file's paths start; by default its folder")
    path_column: str | None = Field(None, description="In place of `path`")
    label_column: str | None = Field(None, description="In place of `label`")
    split_column: str | None = Field(None, description="In place of `split`; none passes over all such columns")
    split_file: str | None = Field(
        None, description="A file, or a folder of lists, that gives the splits; by default found, or none"
    )
    held_out: str | None = Field(
        None, description="Which to use of several kinds of validation or test split, as in id_val,id_test; or all"
    )
    bias_column: str | None = Field(None, description="In place of `bias`")
    site_column: str | None = Field(None, description="Where each image came from, such as its hospital")
    group_column: str | None = Field(
        None, description="Ids, such as patients, that stay in one split: a column, folder, prefix, PatientID or none"
    )
    overlap: Literal["leave_out", "keep"] = Field(
        "leave_out", description="What becomes of training images whose picture or id your held-out splits have too"
    )
    copies: Literal["near", "exact"] = Field("near", description="Which copies of a picture are kept in one split")
    page: int | None = Field(None, ge=1, description="Which page to read of files that have several, from 1")
    grey_levels: Annotated[str, BeforeValidator(_tidy_levels)] = Field(
        "auto", description="Read images of over 8 bits over the range that they use, their type's, or [low, high]"
    )
    # Only migrations turn these off, for studies that began before their kind of file was read.
    find_splits: bool = True
    dicom: bool = True

    @property
    def folder(self) -> Path:
        return Path(self.root).expanduser()

    @property
    def files(self) -> list[str]:
        """Those of the user's that may be lists, which nothing may write over."""
        return [path for path in (self.source, self.corrections, self.split_file, self.target_images) if path]

    def column(self, role: str) -> str | None:
        """The column that is named for a role."""
        name = getattr(self, f"{role}_column")
        if role == "group" and (name or "").casefold() in IDS_OUTSIDE_TABLES:
            return None
        return None if role in ("split", "group") and is_none(name) else name


def _tidy_names(value: object) -> object:
    """One spelling for each set of names, so that another order or case is the same setting."""
    if value is None or value is False:
        return "none"
    if not isinstance(value, str):
        return value
    return ",".join(sorted(set(value.casefold().replace(",", " ").split()))) or "none"


class ModelSpec(Settings):
    backbone: str = Field("auto", description="mlp, convnet, a timm name, or auto to suit the images")
    # Unset, these two are auto for the backbone `auto`, and false for one that is named.
    pretrained: bool | Literal["auto"] | None = Field(
        None, description="Start from timm's weights; auto where it has some"
    )
    frozen: bool | Literal["auto"] | None = Field(
        None, description="Compute the backbone's features once and train the head alone; auto where that can work"
    )
    input_size: int | None = Field(None, ge=8, le=1024, description="Side to which a timm backbone resizes images")
    head_width: Annotated[int, Field(ge=0, le=65536)] | Literal["auto"] = Field(
        100, description="The head's hidden units; 0 is a linear head; auto is 0 on a frozen backbone, and else 100"
    )
    ignore: Annotated[str, BeforeValidator(_tidy_names)] = Field(
        "none", description="surroundings, camera, or both with a comma; auto where that is safe; or none"
    )
    names: Literal["auto", "none"] = Field(
        "none", description="auto starts a head on a frozen backbone from the classes' names, where those fit"
    )

    @property
    def ignores(self) -> list[str]:
        return [] if self.ignore in ("auto", "none") else self.ignore.split(",")


class TrainSpec(Settings):
    epochs: int = Field(10, ge=1, le=100_000, description="Passes over the training set")
    min_steps: int = Field(20, ge=1, le=100_000, description="An epoch of small data repeats it to reach this")
    batch_size: int = Field(256, ge=2, le=1_000_000, description="Images in a step, over all workers")
    lr: float = Field(3e-3, gt=0, description="Peak learning rate")
    weight_decay: float = Field(0.01, ge=0, description="Decoupled for adamw, so 0 is plain Adam")
    optimizer: Literal["adamw", "sgd"] = Field("adamw", description="SGD has momentum 0.9")
    schedule: Literal["cosine", "constant"] = Field("cosine", description="How the learning rate falls")
    precision: Literal["auto", "bf16", "fp32", "fp64"] = Field("auto", description="auto is bf16 where fast")
    flip: bool = Field(False, description="Mirror half the images left to right")
    crop: Annotated[int, Field(ge=0, le=512)] | Literal["auto"] = Field(
        0, description="Shift images by up to this many pixels; auto is 1 for the MLP, and else 0"
    )
    resized_crop: float = Field(1.0, ge=0.01, le=1, description="Crop at random to at least this share of the area")
    jitter: float = Field(0.0, ge=0, le=1, description="Vary brightness, contrast and saturation by this, and the hue")
    warmup: float = Field(0.0, ge=0, le=1, description="Share of the steps over which the learning rate rises")
    clip: float | None = Field(None, gt=0, description="The largest norm of a step's gradient")
    accumulate: int = Field(1, ge=1, le=10_000, description="Batches whose gradients make one step")
    average: float = Field(0.0, ge=0, le=1, description="The model is the mean of the weights in this last share")
    decay_norms: bool = Field(True, description="Whether weight decay reaches norms, biases and tokens")
    backbone_lr_scale: float = Field(1.0, gt=0, description="The backbone's learning rate, as a share of lr")
    trained_blocks: int | None = Field(None, ge=0, description="Train only a pretrained backbone's last blocks")
    probe: int = Field(1, ge=1, le=100, description="Whose errors a method takes for conflicts; 1 is the best probe")
    head_start: Literal["random", "plain", "best"] = Field(
        "random", description="Start from the best head on frozen features, or the best that is not debiased"
    )

    @property
    def shift(self) -> int:
        """`crop: auto` asks nothing of the model, so it counts as 0 until a run is built."""
        return 0 if self.crop == "auto" else self.crop

    @property
    def augments(self) -> bool:
        return bool(self.flip or self.shift or self.resized_crop < 1 or self.jitter)

    @property
    def fine_tunes(self) -> bool:
        """Whether it needs a pretrained backbone that trains."""
        return self.trained_blocks is not None or self.head_start != "random"


class ProxySpec(Settings):
    kind: str = Field("auto", description="gce or ridge; auto is ridge for a pretrained backbone, else gce")
    scored_on: Literal["auto", "quick", "val", "one_fold", "all_folds"] = Field(
        "auto", description="The images that score a run; auto takes folds where val has too few conflicts"
    )
    cv_folds: int = Field(5, ge=2, le=20, description="Into which the training and validation images are cut")
    batch_size: int | None = Field(None, ge=2, le=1_000_000, description="By default it suits the data and the network")
    epochs: int = Field(3, ge=1, le=10_000, description="Passes of each fold's network")
    lr: float = Field(1e-3, gt=0, description="Learning rate")
    q: float = Field(0.7, ge=0, le=1, description="How strongly GCE favours easy images")
    folds: int = Field(2, ge=2, le=20, description="Each image is predicted by a network that never saw it")
    guard: bool = Field(True, description="Let `blind` fall back to accuracy where no shortcut shows")
    screen_labels: bool | Literal["auto"] = Field(
        "auto", description="Leave images that look mislabelled out of the conflicts; auto where that clearly pays"
    )
    seed: Seed = Field(0, description="Seed of the folds and the networks")


class SearchSpec(Settings):
    trials: int = Field(12, ge=1, le=100_000, description="For each method in each matrix cell")
    objective: Objective | Literal["auto"] = Field("auto", description="The validation score that decides the winner")
    final_seeds: int = Field(3, ge=0, le=1000, description="Fresh runs of each winner; only these are tested")
    seed: Seed = Field(0, description="Seed of the sampler and of every trial")
    concurrency: Literal["auto"] | Annotated[int, Field(ge=1, le=10_000)] = Field(
        "auto", description="Trials at a time"
    )
    batch: Literal["auto"] | Annotated[int, Field(ge=1, le=1024)] = Field(
        "auto", description="The most trials that train together, where a method and its network allow that"
    )
    sampler: Literal["tpe", "gp", "random", "local"] = Field("tpe", description="What proposes the trials")
    give_up: bool = Field(False, description="End the study of a method that is clearly behind, but never ERM's")
    erm_alone: bool = Field(False, description="Search only ERM where it would be recommended whatever else ran")
    grace: float = Field(0.33, ge=0.01, le=1, description="Share of a trial before ASHA may stop it; 1 never")


def _check_gpus(value: float) -> float:
    if value > 1 or 0 < value < 0.01:
        raise ValueError("a worker takes one GPU, none, or a share from 0.01; for more, set resources.workers")
    return value


class Resources(Settings):
    workers: int = Field(1, ge=1, le=4096, description="Ray Train workers for each trial")
    cpus: int = Field(1, ge=1, le=4096, description="For each worker")
    gpus: Literal["auto"] | Annotated[float, Field(ge=0), AfterValidator(_check_gpus)] = Field(
        "auto", description="For each worker; a fraction shares a card"
    )
    wait_minutes: float = Field(20.0, gt=0, description="Give up once a cluster has had no node for a trial this long")

    @property
    def device(self) -> str:
        """As `--device` takes it."""
        if self.gpus == "auto":
            return "auto"
        return "cuda" if self.gpus else "cpu"


SECTIONS: dict[str, type[Settings]] = {
    "data": DataSpec,
    "model": ModelSpec,
    "train": TrainSpec,
    "proxy": ProxySpec,
    "search": SearchSpec,
    "resources": Resources,
}


def _refuse_auto(name: str) -> str:
    if name == "auto":
        raise ValueError("auto has not been resolved")
    return name


Name = Annotated[str, AfterValidator(_refuse_auto)]


class ResolvedModel(ModelSpec):
    backbone: Name
    pretrained: bool = False
    frozen: bool = False
    head_width: int = 100
    ignore: Name = "none"

    @property
    def reads_names(self) -> bool:
        return self.frozen and self.names == "auto"

    def ignoring(self, names: Iterable[str]) -> "ResolvedModel":
        return self.model_copy(update={"ignore": ",".join(sorted(names)) or "none"})


class ResolvedProxy(ProxySpec):
    kind: Name
    scored_on: ScoredOn  # type: ignore[assignment]

    @model_validator(mode="before")
    @classmethod
    def _enlarge_a_lone_fold(cls, values: dict[str, Any]) -> dict[str, Any]:
        """So that it holds enough conflicts. Where all folds score a run, fewer would only weaken the proxy."""
        if values.get("scored_on") != "val_or_fold":
            return values
        return values | {"cv_folds": min(values.get("cv_folds", LONE_FOLD_OF), LONE_FOLD_OF)}
