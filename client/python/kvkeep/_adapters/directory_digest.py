"""Identifies a checkpoint directory by the contents of its files."""

import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# The patterns of the tensor, configuration, image processor and model code files.
_FILE_PATTERNS = ("**/*.safetensors", "*.bin", "*.pt", "*.pth", "*.gguf", "*.json", "*.py")
_CHUNK_BYTES = 32 << 20
_THREAD_COUNT = 16


def _list_files(directory: Path) -> list[Path]:
    return sorted(
        file for pattern in _FILE_PATTERNS for file in directory.glob(pattern) if file.is_file()
    )


def is_unchanged_since(directory: Path, time_ns: int) -> bool:
    """Returns whether the files of `directory`, and the symlinks to it, predate `time_ns`.

    If they do, an engine that read the files after `time_ns` has their current contents.
    """
    try:
        files = _list_files(directory)
        links = [path for path in directory.absolute().parents if path.is_symlink()]
        change_times = [path.lstat().st_ctime_ns for path in (directory, *links, *files)]
        change_times += [path.stat().st_ctime_ns for path in (directory, *files)]
    except OSError:
        return False
    return bool(files) and max(change_times) < time_ns


def _hash_chunk(file: Path, offset: int) -> bytes:
    with file.open("rb", buffering=0) as stream:
        return hashlib.sha256(os.pread(stream.fileno(), _CHUNK_BYTES, offset)).digest()


def compute_directory_digest(directory: Path, since_ns: int) -> str | None:
    """Returns a digest of every byte of the files, or None if they changed after `since_ns`."""
    digest = hashlib.sha256()
    try:
        chunks = [
            (file, offset)
            for file in _list_files(directory)
            for offset in range(0, file.stat().st_size + 1, _CHUNK_BYTES)
        ]
        with ThreadPoolExecutor(_THREAD_COUNT) as executor:
            hashes = executor.map(lambda chunk: _hash_chunk(*chunk), chunks)
            for (file, _), chunk_hash in zip(chunks, hashes, strict=True):
                digest.update(os.fsencode(file.relative_to(directory)) + b"\0" + chunk_hash)
    except OSError:
        return None
    return digest.hexdigest() if is_unchanged_since(directory, since_ns) else None
