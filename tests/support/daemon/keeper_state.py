"""Reads and writes a keeper's entries through the server protocol, and serializes them as JSON."""

import contextlib
import fcntl
import os
import socket
import stat
import subprocess
from base64 import b64decode, b64encode

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

CLAIM, PUT = 1, 2


def create_packet_class():
    """Returns a message class with the wire format of KeeperPacket in stored.proto."""
    file = descriptor_pb2.FileDescriptorProto(name="keeper.proto", syntax="proto3")
    fields = file.message_type.add(name="Packet").field
    for number, (name, kind) in enumerate(
        {"kind": "INT32", "name": "STRING", "value": "BYTES"}.items(), 1
    ):
        fields.add(name=name, number=number, type=f"TYPE_{kind}", label="LABEL_OPTIONAL")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Packet"))


Packet = create_packet_class()


class KeeperConnection(contextlib.ExitStack):
    """Connects as the server to a keeper that has no server.

    `entries` maps each entry name to (value, descriptors).
    """

    def __init__(self, runtime_dir):
        super().__init__()
        # The keeper accepts the next server only after the placeholder `process` has exited.
        process = self.enter_context(subprocess.Popen(["cat"], stdin=subprocess.PIPE))
        self.socket = self.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        self.socket.settimeout(60)
        self.socket.connect(str(runtime_dir / "keeper.sock"))
        self.send_packet(Packet(kind=CLAIM), [self.register_descriptor(os.pidfd_open(process.pid))])
        self.entries = {}
        while (received := self.receive_packet())[0].kind == PUT:
            packet, descriptors = received
            if packet.name != "listeners" and not packet.name.startswith("keeper/"):
                self.entries[packet.name] = (packet.value, descriptors)

    def register_descriptor(self, descriptor):
        self.callback(os.close, descriptor)
        return descriptor

    def send_packet(self, packet, descriptors):
        socket.send_fds(self.socket, [b"\0" + packet.SerializeToString()], descriptors)

    def receive_packet(self):
        data, descriptors, _, _ = socket.recv_fds(self.socket, 1 << 16, 253)
        return Packet.FromString(data[1:]), list(map(self.register_descriptor, descriptors))

    def put_entry(self, name, value, descriptors):
        self.send_packet(Packet(kind=PUT, name=name, value=value), descriptors)
        assert self.receive_packet()[0].kind == PUT


def dump_file(descriptor):
    """Returns the size and the nonzero extents of a sparse file."""
    size, extents, end = os.fstat(descriptor).st_size, {}, 0
    with contextlib.suppress(OSError):  # lseek fails with ENXIO after the last extent.
        while True:
            begin = os.lseek(descriptor, end, os.SEEK_DATA)
            end = os.lseek(descriptor, begin, os.SEEK_HOLE)
            data = os.pread(descriptor, end - begin, begin).rstrip(b"\0")
            extents[begin] = b64encode(data).decode()
    return {"size": size, "extents": extents}


def restore_file(descriptor, dump):
    os.ftruncate(descriptor, dump["size"])
    for offset, data in dump["extents"].items():
        os.pwrite(descriptor, b64decode(data), int(offset))


def dump_descriptor(descriptor):
    if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
        with socket.socket(fileno=os.dup(descriptor)) as duplicate:
            return {"kind": "local" if duplicate.family == socket.AF_UNIX else "tcp"}
    if "memfd:" not in os.readlink(f"/proc/self/fd/{descriptor}"):
        return {"kind": "pidfd"}
    seals = fcntl.fcntl(descriptor, fcntl.F_GET_SEALS)
    return {"kind": "memfd", "seals": seals, **dump_file(descriptor)}


def restore_descriptor(dump, stack):
    """Recreates a descriptor. The client end of a local socket stays open until `stack` closes."""
    if dump["kind"] == "local":
        ends = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        stack.enter_context(ends[1])
        return ends[0].detach()
    if dump["kind"] == "tcp":
        listener = socket.create_server(("127.0.0.1", 0))
        listener.setblocking(False)
        return listener.detach()
    if dump["kind"] == "pidfd":
        return os.pidfd_open(os.getpid())
    descriptor = os.memfd_create("fixture", os.MFD_ALLOW_SEALING | os.MFD_CLOEXEC)
    restore_file(descriptor, dump)
    fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, dump["seals"])
    return descriptor


def dump_state(runtime_dir, disk_dir):
    """Returns the keeper's entries and the files in `disk_dir` as JSON values."""
    state = {"entries": {}, "files": {}}
    with KeeperConnection(runtime_dir) as keeper:
        for name, (value, descriptors) in keeper.entries.items():
            dumps = list(map(dump_descriptor, descriptors))
            state["entries"][name] = {"value": b64encode(value).decode(), "descriptors": dumps}
    for path in disk_dir.iterdir():
        with path.open("rb") as file:
            state["files"][path.name] = dump_file(file.fileno())
    return state


def restore_state(state, runtime_dir, disk_dir, stack):
    with KeeperConnection(runtime_dir) as keeper:
        for name, entry in state["entries"].items():
            descriptors = [restore_descriptor(dump, stack) for dump in entry["descriptors"]]
            keeper.put_entry(
                name, b64decode(entry["value"]), list(map(keeper.register_descriptor, descriptors))
            )
    disk_dir.mkdir(mode=0o700)
    for name, dump in state["files"].items():
        (disk_dir / name).touch(mode=0o600)
        with (disk_dir / name).open("r+b") as file:
            restore_file(file.fileno(), dump)
