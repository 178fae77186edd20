"""The kinds of patch on the audit's page, where a user corrects what counts as the subject."""

from typing import Any

from raydebias.data.patch_kinds_file import as_record
from raydebias.report.render import thumbnail
from raydebias.selection.examiner import Examiner
from raydebias.store.cache import digest
from raydebias.training.encoding import as_bytes

TILES = 6
TILE_SIDE = 64


def patch_kinds(examiner: Examiner) -> dict[str, Any] | None:
    """None where the backbone finds no subject."""
    sample = examiner.sample
    if sample.kinds is None or sample.tokens is None:
        return None
    kinds = []
    for tiles, share in zip(sample.kinds.tiles(sample.images, sample.tokens, TILES), sample.kinds.shares, strict=True):
        pictures = [thumbnail(tile.numpy(), TILE_SIDE) for tile in as_bytes(tiles)]
        kinds.append({"tiles": pictures, "share": float(share)})
    file = as_record(sample.kinds, examiner.lens.backbone)
    return {"kinds": kinds, "file": file, "digest": digest(file)}
