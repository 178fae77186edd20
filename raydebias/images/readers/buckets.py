"""Data in a bucket. The readers get a copy in the cache, which each command brings up to date."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath

from pyarrow.fs import FileInfo

from raydebias.config.document import PATH_KEYS, is_address, missing_source
from raydebias.config.sections import DataSpec
from raydebias.errors import InputError
from raydebias.images.decoding.pictures import SUFFIXES, is_clutter
from raydebias.images.readers.split_files import LIST_FOLDERS, LIST_SUFFIXES
from raydebias.images.readers.user_splits import IMAGES_ALONE
from raydebias.images.table import refuse
from raydebias.progress import Meter
from raydebias.store import cache, layout
from raydebias.store.folder import Folder

DOWNLOADS = 16
# Their tables name images, which are sought in the table's folder.
_NAME_IMAGES = ("source", "target_images")


def with_local_paths(spec: DataSpec) -> DataSpec:
    names = [key.removeprefix("data.") for key in PATH_KEYS]
    remote = {name: getattr(spec, name) for name in names if is_address(getattr(spec, name))}
    return spec.model_copy(update={name: str(on_disk(place, name in _NAME_IMAGES)) for name, place in remote.items()})


def on_disk(place: str, with_its_folder: bool = False) -> Path:
    """The path of a file or folder, or of its copy. A table may bring its folder along."""
    if not is_address(place):
        return Path(place).expanduser()
    wanted = Folder.at(place)
    if not wanted.exists(""):
        raise InputError(missing_source(place))
    is_file = wanted.info("").is_file
    folder = wanted.parent if is_file else wanted
    key = cache.digest(folder.location.split("/")[:4])  # Each of a bucket's top folders leaves the cache by itself.
    entry = cache.cache_root() / "buckets" / key

    def copy_of(folder: Folder) -> Path:
        return entry / folder.location.partition("://")[2]

    with cache.naming_the_cache(), cache.lock("buckets", key):
        entry.mkdir(exist_ok=True)
        cache.mark_used(entry)
        if is_file and (not with_its_folder or Path(place).suffix.lower() in SUFFIXES):
            _download(wanted.parent, {wanted.name: wanted.info("")}, copy_of(wanted.parent))
            return copy_of(wanted)
        _mirror(folder, copy_of(folder))
        # Lists of test images may lie beside a folder that is only called `images`.
        if not is_file and IMAGES_ALONE.fullmatch(folder.name) and folder.location != folder.bucket_address:
            _mirror_lists(folder.parent, copy_of(folder.parent))
    return copy_of(wanted)


def _mirror(folder: Folder, copy: Path, suffixes: tuple[str, ...] = ("",)) -> None:
    files = folder.listing()
    marks = (f"/{layout.JOURNAL}", f"/{layout.ACTIVITY}")
    searches = tuple(name.rpartition("/")[0] + "/" for name in files if name.endswith(marks))
    files = {
        name: info for name, info in files.items() if name.lower().endswith(suffixes) and not name.startswith(searches)
    }
    for path in copy.rglob("*"):
        if path.is_file() and path.relative_to(copy).as_posix() not in files:
            path.unlink()
    for parent, _, _ in os.walk(copy, topdown=False):
        if not any(Path(parent).iterdir()):
            Path(parent).rmdir()
    _download(folder, files, copy)


def _mirror_lists(folder: Folder, copy: Path) -> None:
    files = folder.listing(recursive=False)
    for path in copy.iterdir():
        if path.is_file() and path.name not in files:
            path.unlink()
    _download(folder, {name: info for name, info in files.items() if name.lower().endswith(LIST_SUFFIXES)}, copy)
    for name in {inner.name for inner in folder.folders()} | {inner.name for inner in copy.glob("*/")}:
        if LIST_FOLDERS.fullmatch(name):
            _mirror(folder / name, copy / name, LIST_SUFFIXES)


def _download(folder: Folder, files: dict[str, FileInfo], copy: Path) -> None:
    """Those that are new or changed. A hidden name is never data, and `..` would lead out of the copy."""
    names = [name for name in files if not any(map(is_clutter, name.split("/"))) and not name.startswith("/")]
    refuse(f"These names in {folder} have two slashes in a row. Rename them:", (name for name in names if "//" in name))
    parents = {str(parent) for name in names for parent in PurePosixPath(name).parents}  # Some tools mark folders so.
    due = [name for name in names if name not in parents and not _is_current(copy / name, files[name])]
    copy.mkdir(parents=True, exist_ok=True)
    size = sum(files[name].size for name in due)
    free = shutil.disk_usage(copy).free
    if size > free:
        raise InputError(
            f"{folder} holds {size / 1e9:,.1f} GB, and the cache, {cache.cache_root()}, has room for "
            f"{free / 1e9:,.1f}. Name a smaller folder, or move the cache with RAYDEBIAS_CACHE."
        )

    def fetch(name: str) -> None:
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        folder.download(name, copy / name)
        os.utime(copy / name, ns=(files[name].mtime_ns,) * 2)  # Last, so that a part is never taken for the whole.

    meter = Meter(f"Fetching {folder}", len(due), quiet_seconds=1)
    with ThreadPoolExecutor(DOWNLOADS) as threads:
        for _ in threads.map(fetch, due):
            meter.add(1)


def _is_current(path: Path, info: FileInfo) -> bool:
    return path.is_file() and (path.stat().st_size, path.stat().st_mtime_ns) == (info.size, info.mtime_ns)
