"""A model's record of the pictures that it saw, so that they never flatter its scores.

A model holds digests alone. Signatures are small likenesses of the pictures, so they stay in the output folder.
"""

import io
import zipfile
import zlib
from dataclasses import dataclass, replace

import numpy as np

from raydebias.errors import InputError
from raydebias.images.data import Data
from raydebias.images.decoding.pixels import facts_of, signature_store
from raydebias.images.decoding.store import KEY_TYPE, content_key
from raydebias.images.table import Images
from raydebias.store import layout, migrations
from raydebias.store.folder import Folder

UNSEEN, VALIDATED, TRAINED = range(3)


@dataclass(frozen=True)
class Seen:
    """The first four have a row for each training and validation image."""

    keys: np.ndarray  # Digests of the files.
    pixels: np.ndarray  # Digests of their pixels.
    labels: np.ndarray
    uses: np.ndarray  # VALIDATED or TRAINED.
    held_out: np.ndarray  # The keys of test images that share no picture or id with those.
    fingerprint: np.ndarray  # The data's, which names its signatures and salts the digests of its ids.
    ids: np.ndarray
    id_rows: np.ndarray  # For each of those, an image that has it.


def id_digest(key: str, salt: str) -> bytes:
    return content_key(ascii((salt, key)).encode())


def keep_pictures(out: Folder, data: Data) -> None:
    """What the records of a search's models are made from. Workers on other nodes have no store of pictures."""
    images = data.pooled
    fingerprint = data.summary.fingerprint
    if images.generated or out.exists(_record_name(fingerprint)):
        return
    signatures = io.BytesIO()
    np.save(signatures, signature_store(images.framing).get(images.keys))
    out.write(_signatures_name(fingerprint), signatures.getvalue())
    held_out = np.array(data.test.keys, KEY_TYPE)[~np.isin(data.test.units, images.units)]
    _write(out, _record_name(fingerprint), _record(images, TRAINED, held_out, fingerprint))


def _record(images: Images, use: int, held_out: np.ndarray, fingerprint: str) -> Seen:
    ids = [(key, row) for row, item in enumerate(images.items) for key in item.ids]
    return Seen(
        keys=np.array(images.keys, KEY_TYPE),
        pixels=facts_of(images)["pixels"],
        labels=images.labels,
        uses=np.full(len(images), use, np.uint8),
        held_out=held_out,
        fingerprint=np.array(fingerprint),
        ids=np.array([id_digest(key, fingerprint) for key, _ in ids], KEY_TYPE),
        id_rows=np.array([row for _, row in ids], np.int32),
    )


def save_also_seen(model: Folder, copy: Folder, images: Images | None) -> None:
    """The record of a model's copy, whose offsets were set on the labels of these images."""
    seen = load_seen(model)
    if seen and images:
        held_out = np.setdiff1d(seen.held_out, np.array(images.keys, KEY_TYPE))
        new = _record(images, VALIDATED, held_out, str(seen.fingerprint))
        new = replace(new, id_rows=new.id_rows + len(seen.keys))
        lists = ("keys", "pixels", "labels", "uses", "ids", "id_rows")
        seen = replace(new, **{name: np.concatenate([getattr(seen, name), getattr(new, name)]) for name in lists})
    if seen:
        _write(copy, layout.TRAINED_ON, seen)


def save_seen(model: Folder, out: Folder, fingerprint: str, trained: np.ndarray) -> None:
    """`trained` marks the pooled rows that the model trained on. A generated benchmark leaves no record."""
    seen = _read(out, _record_name(fingerprint))
    if seen:
        uses = np.where(trained, TRAINED, VALIDATED).astype(np.uint8)
        _write(model, layout.TRAINED_ON, replace(seen, uses=uses))


def load_seen(model: Folder) -> Seen | None:
    return _read(model, layout.TRAINED_ON)


def load_signatures(out: Folder, seen: Seen) -> np.ndarray | None:
    """One for each of its keys, where the model still lies in its output folder."""
    name = _signatures_name(str(seen.fingerprint))
    data = out.read(name)
    if data is None:
        return None
    try:
        signatures = np.load(io.BytesIO(data))
    except (ValueError, EOFError) as error:
        raise _damaged(out, name) from error
    return signatures if len(signatures) == len(seen.keys) else None  # A calibrated copy has seen more.


def _write(folder: Folder, name: str, seen: Seen) -> None:
    data = io.BytesIO()
    np.savez_compressed(data, **vars(seen))
    folder.write(name, data.getvalue())


def _read(folder: Folder, name: str) -> Seen | None:
    data = folder.read(name)
    if data is None:
        return None
    try:
        return Seen(**migrations.seen(dict(np.load(io.BytesIO(data)))))
    except (ValueError, EOFError, KeyError, TypeError, zipfile.BadZipFile, zlib.error) as error:
        raise _damaged(folder, name) from error


def _damaged(folder: Folder, name: str) -> InputError:
    return InputError(f"{folder}/{name}, a record of the training images, is damaged. Restore it, or delete it.")


def _record_name(fingerprint: str) -> str:
    return f"{layout.ROWS}/{fingerprint}-seen.npz"


def _signatures_name(fingerprint: str) -> str:
    return f"{layout.ROWS}/{fingerprint}-signatures.npy"
