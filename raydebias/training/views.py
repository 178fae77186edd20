"""A frozen backbone's views of each image: summaries of some early blocks, and the final features."""

from torch import Tensor

from raydebias.data.dataset import Dataset

LAST_VIEW = "features"


def view_names(dataset: Dataset) -> list[str]:
    """From the pixels on."""
    return [*dataset.info["views"], LAST_VIEW]


def view_of(dataset: Dataset, split: str, name: str) -> Tensor:
    if name == LAST_VIEW:
        return dataset.inputs(split)
    widths = dataset.info["views"]
    views = dataset.views(split).split(list(widths.values()), dim=1)
    return views[list(widths).index(name)]
