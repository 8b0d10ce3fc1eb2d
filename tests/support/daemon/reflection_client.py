"""A gRPC client with no generated code, which obtains message types by server reflection."""

from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message_factory import GetMessageClass
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)


class ReflectionClient:
    """Calls kvkeep's RPCs by `path`, which has the form "Admin/GetPool"."""

    def __init__(self, channel):
        self.channel = channel
        self.types = DescriptorPool(ProtoReflectionDescriptorDatabase(channel))

    def get_full_path(self, path):
        return "/kvkeep.v1." + path.replace("/", "Service/")

    def find_method(self, path):
        _, service, name = self.get_full_path(path).split("/")
        return self.types.FindServiceByName(service).methods_by_name[name]

    def serialize_request(self, path, **fields):
        return GetMessageClass(self.find_method(path).input_type)(**fields).SerializeToString()

    def create_stub(self, path, kind="unary_unary"):
        return getattr(self.channel, kind)(
            self.get_full_path(path),
            lambda fields: self.serialize_request(path, **fields),
            GetMessageClass(self.find_method(path).output_type).FromString,
        )

    def __call__(self, path, **fields):
        return self.create_stub(path)(fields, timeout=30)

    def send_schedule_request(self, **request):
        return self("Scheduler/ScheduleOnce", request=request).response


def make_admit_order(sequence, tokens):
    return {"admit": {"sequence": sequence, "prompt": {"scope": "s", "tokens": tokens}}}
