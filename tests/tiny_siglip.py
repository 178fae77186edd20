"""Stands in for SigLIP in this process. It has seeded weights, and knows only the words that a test teaches."""

import contextlib
import re
from unittest import mock

import torch
from timm.models import VisionTransformer
from torch.nn import functional as F

from raydebias.models import siglip

WIDTH = 32
REAL = {name: getattr(siglip, name) for name in ("WIDTH", "image_half", "text_vectors")}
MEANINGS = {}


def image_half(pretrained):
    """Its last feature is always 0."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        network = VisionTransformer(
            siglip.SIDE, 32, num_classes=0, embed_dim=WIDTH, depth=2, num_heads=2, global_pool="avg"
        )
        network.fc_norm.weight[-1] = 0
        return network.half().float()


def text_vectors(phrases):
    """A phrase that it was not taught fits no picture."""
    known = [[MEANINGS[word] for word in re.findall(r"\w+", phrase) if word in MEANINGS] for phrase in phrases]
    return F.normalize(torch.stack([sum(vectors, torch.eye(WIDTH)[-1]) for vectors in known]))


@torch.no_grad()
def teach(word, pictures, others):
    """From float pictures that the word is true of, and others."""
    network = image_half(True).eval()
    having, lacking = (
        F.normalize(network(2 * F.interpolate(each, siglip.SIDE) - 1)).mean(dim=0) for each in (pictures, others)
    )
    MEANINGS[word] = F.normalize(having - lacking, dim=0) / 4


@contextlib.contextmanager
def standing_in():
    with mock.patch.multiple(siglip, WIDTH=WIDTH, image_half=image_half, text_vectors=text_vectors):
        yield
