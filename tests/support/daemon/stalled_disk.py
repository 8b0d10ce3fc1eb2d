"""A directory whose I/O can be blocked, for daemons that preload a small interposer library.

    disk = StalledDisk(tmp_path)
    with disk.start_daemon() as daemon:  # Or add disk.environment to the daemon's environment.
        pool = daemon.connect().create_pool(..., disk_dir=disk.directory)
        with disk.stall("read"):
            ...

Files outside `disk.directory` are not affected.
"""

import contextlib
import os
import subprocess
from pathlib import Path
from unittest import mock

from support.daemon.process import Daemon

OPERATIONS = ("read", "write", "sync", "open", "remove", "stat")

LIBRARY_SOURCE = r"""
#define _GNU_SOURCE
#include <dlfcn.h>
#include <libaio.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#define ORIGINAL(name) ((typeof(&name))dlsym(RTLD_NEXT, #name))

static void block_path(const char* operation, const char* path) {
  const char* root = getenv("STALLED_DISK_ROOT");
  char name[PATH_MAX];
  if (strncmp(path, name, snprintf(name, sizeof(name), "%s/disk", root)) != 0) return;
  snprintf(name, sizeof(name), "%s/stall-%s", root, operation);
  if (access(name, F_OK) != 0) return;
  char marker[PATH_MAX];
  snprintf(marker, sizeof(marker), "%s/blocked", root);
  mknod(marker, S_IFREG | 0600, 0);
  while (access(name, F_OK) == 0) usleep(10000);
}

static void block_descriptor(const char* operation, int fd) {
  char link[64], path[PATH_MAX] = {0};
  snprintf(link, sizeof(link), "/proc/self/fd/%d", fd);
  if (readlink(link, path, sizeof(path) - 1) > 0) block_path(operation, path);
}

// Submission succeeds, and the wait for completion blocks.
static _Thread_local struct iocb last_request;

int io_submit(io_context_t context, long count, struct iocb* requests[]) {
  last_request = *requests[0];
  return ORIGINAL(io_submit)(context, count, requests);
}

int io_getevents(io_context_t context, long minimum, long maximum, struct io_event* events,
                 struct timespec* timeout) {
  block_descriptor(last_request.aio_lio_opcode == IO_CMD_PREAD ? "read" : "write",
                   last_request.aio_fildes);
  return ORIGINAL(io_getevents)(context, minimum, maximum, events, timeout);
}

int fdatasync(int fd) {
  block_descriptor("sync", fd);
  return ORIGINAL(fdatasync)(fd);
}

int flock(int fd, int operation) {
  block_descriptor("open", fd);
  return ORIGINAL(flock)(fd, operation);
}

int unlink(const char* path) {
  block_path("remove", path);
  return ORIGINAL(unlink)(path);
}

int statvfs(const char* path, struct statvfs* result) {
  block_path("stat", path);
  return ORIGINAL(statvfs)(path, result);
}
"""


class StalledDisk:
    def __init__(self, root):
        self._root = Path(root).resolve()
        self.directory = self._root / "disk"
        library = self._root / "libstalled_disk.so"
        command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library]
        subprocess.run(command, input=LIBRARY_SOURCE, text=True, check=True)
        self.environment = {
            "LD_PRELOAD": f"{os.environ.get('LD_PRELOAD', '')} {library}".strip(),
            "ASAN_OPTIONS": os.environ.get("ASAN_OPTIONS", "") + ":verify_asan_link_order=0",
            "STALLED_DISK_ROOT": str(self._root),
        }

    def start_daemon(self, *arguments, **keywords):
        """Returns a Daemon that preloads the library. All arguments are passed to Daemon."""
        with mock.patch.dict(os.environ, self.environment):
            return Daemon(*arguments, **keywords)

    def begin_stall(self, *operations):
        """Blocks `operations`, or all OPERATIONS if none is given, until end_stall is called."""
        assert set(operations) <= set(OPERATIONS), operations
        (self._root / "blocked").unlink(missing_ok=True)
        for operation in operations or OPERATIONS:
            (self._root / f"stall-{operation}").touch()

    def end_stall(self):
        for operation in OPERATIONS:
            (self._root / f"stall-{operation}").unlink(missing_ok=True)

    @contextlib.contextmanager
    def stall_operations(self, *operations):
        self.begin_stall(*operations)
        try:
            yield
        finally:
            self.end_stall()

    def has_blocked(self):
        """Returns whether a call has blocked since begin_stall."""
        return (self._root / "blocked").exists()
