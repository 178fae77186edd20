"""From a data section to its images in their splits."""

import os
from collections.abc import Hashable, Sequence

from raydebias.config.document import GENERATED
from raydebias.config.sections import DataSpec
from raydebias.errors import InputError
from raydebias.images.copies import find_copies
from raydebias.images.data import Data, fingerprint_of, sharing, stated_columns, summary_of
from raydebias.images.decoding.framing import choose_framing, describe_levels, grey_levels
from raydebias.images.decoding.pictures import Crop, Framing
from raydebias.images.decoding.pixels import decoded
from raydebias.images.generated.benchmarks import generated
from raydebias.images.readers.choose import list_data
from raydebias.images.readers.columns import refuse_many_classes, with_classes
from raydebias.images.readers.corrections import check_enough
from raydebias.images.splits import inseparable, limited, planted, usual_bias, with_noise, with_splits, without_twins
from raydebias.images.stored_rows import StoredData, with_stored_splits
from raydebias.images.table import Images, refuse
from raydebias.pool import Pool


def prepare(
    spec: DataSpec, pool: Pool | None = None, crop: Crop | None = None, stored: StoredData | None = None
) -> Data:
    """`crop` is the backbone's, where `data.resize` asks for it. A `stored` search keeps the splits that it has."""
    if spec.source in GENERATED:
        return generated(spec)
    images = _named(list_data(spec, resumed=stored is not None), spec)
    images = _read(images, stored.framing if stored else choose_framing(images, spec, crop), pool)
    if spec.target_images:
        check_enough(len(set(images.where(images.target).keys)), spec.target_images, images.classes)
    given = images.splits.tolist()
    try:
        if stored and stored.rows:
            images, copies = _with_units(with_stored_splits(images, stored, spec), spec)
        else:
            images, copies = _cut(images, spec)
    except InputError as error:
        refuse(f"{error} These images cannot be read:", images.unreadable)
        raise
    trained = images.splits == "train"
    usual = usual_bias(images.labels[trained], images.bias[trained], len(images.classes))
    if stored and not stored.summary.spread:
        usual = stored.summary.usual_bias  # Images that are now in no split had a say in it.
    if stored and stored.rows:
        images = with_noise(images, spec)
        fingerprint = stored.summary.fingerprint
    else:
        if spec.planted_ratio is not None:
            images, usual = planted(images, spec)
        if images.framing.levels:
            images = decoded(images, images.framing._replace(levels=grey_levels(images, spec)), pool)
        images = with_noise(limited(images, spec), spec)
        framing = " ".join(map(str, images.framing.key))
        fingerprint = fingerprint_of(images.classes, images.bias_values, stated_columns(images), framing)
    images = images.with_notes(*describe_levels(images.framing))
    return Data(images, summary_of(images, usual, fingerprint), given, sharing(images.items, copies))


def _named(images: Images, spec: DataSpec) -> Images:
    """Slips in the names are refused before any picture is decoded."""
    refuse_many_classes([item.label for item in images.items], spec.source)
    images = with_classes(images)
    if len(images.classes) < 2:
        lack = f"{spec.source} needs at least two classes, and has: {', '.join(images.classes) or 'none'}."
        raise InputError(" ".join([lack, *images.notes]))
    return images


def _read(images: Images, framing: Framing, pool: Pool | None) -> Images:
    readable = decoded(images, framing, pool)
    if len({item.label for item in readable.items}) < 2:
        all_found = all(map(os.path.exists, images.files))
        advice = "" if all_found else "A label file's paths start from its folder, or data.image_folder."
        refuse("Too few images can be read:", readable.unreadable, advice)
    return with_classes(readable, images.classes)


def _cut(images: Images, spec: DataSpec) -> tuple[Images, Sequence[Hashable]]:
    """The splits are cut before target images join any two others."""
    own, copies = _with_units(images.where(~images.target), spec)
    splits = with_splits(own, spec)
    if not spec.target_images:
        return splits, copies
    images, copies = _with_units(splits + images.where(images.target), spec)
    return without_twins(images) if spec.overlap == "leave_out" else images, copies


def _with_units(images: Images, spec: DataSpec) -> tuple[Images, Sequence[Hashable]]:
    """Also a name for each image that its copies share. Target images come last."""
    target = images.target
    copies: Sequence[Hashable]
    copies, notes = find_copies(images.where(~target), spec)
    if target.any():
        with_targets, _ = find_copies(images, spec, asking=target)
        copies = (inseparable([*copies, *[b""] * target.sum()], with_targets) + 1).tolist()
    units = inseparable(copies, [item.group for item in images.items])
    return images.with_column("unit", units.tolist()).with_notes(*notes), copies
