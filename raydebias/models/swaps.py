"""Pictures in which the surroundings alone have changed, which show how far any model relies on them."""

import torch
from torch import Tensor
from torch.nn import functional as F

# A subject is erased with a border of this share of the side, so that no outline of it is left.
BORDER = 0.04


def draw_donors(labels: Tensor, seed: int) -> Tensor:
    """For each image, the row of an image of another class, whose surroundings it gets."""
    if len(labels.unique()) < 2:
        raise ValueError("Swapping surroundings needs images of two classes.")
    others = (labels[:, None] != labels).cpu().float()
    return torch.multinomial(others, 1, generator=torch.Generator().manual_seed(seed))[:, 0].to(labels.device)


def swapped(images: Tensor, masks: Tensor, donors: Tensor, donor_masks: Tensor) -> Tensor:
    """Each image's subject, where it was, in its donor's surroundings. Masks are (image, 1, height, width)."""
    return torch.where(masks, images, without_subjects(donors, donor_masks))


def without_subjects(images: Tensor, masks: Tensor) -> Tensor:
    """The colours round each subject, blurred over it. A picture that is all subject becomes grey."""
    reach = max(round(BORDER * images.shape[-1]), 1)
    holes = F.max_pool2d(masks.to(images.dtype), (2 * reach + 1, 1), stride=1, padding=(reach, 0))
    holes = F.max_pool2d(holes, (1, 2 * reach + 1), stride=1, padding=(0, reach))
    return _filled(images * (1 - holes), 1 - holes)


def _filled(colours: Tensor, known: Tensor) -> Tensor:
    """Fills what is not `known` from a copy of half the size, filled likewise. `colours` are weighted by `known`."""
    if max(colours.shape[-2:]) == 1:
        return torch.where(known > 0, colours / known.clamp(min=1e-12), 0.5)
    height, width = colours.shape[-2:]
    half = ((height + 1) // 2, (width + 1) // 2)
    coarse = _filled(F.adaptive_avg_pool2d(colours, half), F.adaptive_avg_pool2d(known, half))
    return colours + (1 - known) * F.interpolate(coarse, colours.shape[-2:], mode="bilinear")
