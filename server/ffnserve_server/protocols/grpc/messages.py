"""The messages, with only the fields that the server reads or writes.

They are built from this table, into a pool of their own. Generated code would tie the server to one version of
protobuf, and would clash with tritonclient's and kserve's in any process that imports those too.
"""

from collections.abc import Mapping
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from ...errors import RequestError

Message = Any  # Their classes are made at run time.
_Field = descriptor_pb2.FieldDescriptorProto

# Each field is written as in a .proto file, under its number. On the wire, a map is a list of its entries.
_FIELDS: dict[str, dict[int, str]] = {
    "Empty": {},
    "Live": {1: "bool live"},
    "Ready": {1: "bool ready"},
    "ModelName": {1: "string name", 2: "string version"},
    "ServerMetadata": {1: "string name", 2: "string version", 3: "repeated string extensions"},
    "ModelMetadata": {
        1: "string name",
        2: "repeated string versions",
        3: "string platform",
        4: "repeated Tensor inputs",
        5: "repeated Tensor outputs",
    },
    "Value": {
        1: "oneof bool flag",
        2: "oneof int64 signed",
        3: "oneof string text",
        4: "oneof double real",
        5: "oneof uint64 unsigned",
    },
    "Parameter": {1: "string key", 2: "Value value"},
    "Tensor": {1: "string name", 2: "string datatype", 3: "repeated int64 shape", 4: "repeated Parameter parameters"},
    "RequestedOutput": {1: "string name", 2: "repeated Parameter parameters"},
    "InferRequest": {
        1: "string model_name",
        2: "string model_version",
        3: "string id",
        4: "repeated Parameter parameters",
        5: "repeated Tensor inputs",
        6: "repeated RequestedOutput outputs",
    },
    "InferResponse": {
        1: "string model_name",
        2: "string model_version",
        3: "string id",
        4: "repeated Parameter parameters",
        5: "repeated Tensor outputs",
    },
    # These are Triton's additions.
    "StreamResponse": {1: "string error_message", 2: "InferResponse infer_response"},
    "ConfigInput": {1: "string name", 2: "int32 data_type", 4: "repeated int64 dims"},
    "ConfigOutput": {1: "string name", 2: "int32 data_type", 3: "repeated int64 dims"},
    "Config": {
        1: "string name",
        2: "string platform",
        4: "int32 max_batch_size",
        5: "repeated ConfigInput input",
        6: "repeated ConfigOutput output",
    },
    "ConfigResponse": {1: "Config config"},
    "IndexRequest": {2: "bool ready"},
    "IndexEntry": {1: "string name", 2: "string version", 3: "string state", 4: "string reason"},
    "IndexResponse": {1: "repeated IndexEntry models"},
    # These are the health service's.
    "HealthRequest": {1: "string service"},
    "HealthResponse": {1: "int32 status"},
}
# The fields that hold a tensor's numbers are not in the table. They are read and written in place, by these numbers.
INPUTS, RAW_INPUT_CONTENTS, CONTENTS, RAW_OUTPUT_CONTENTS, INFER_RESPONSE = 5, 7, 5, 6, 2
TYPED_CONTENTS = {"FP32": 6, "FP64": 7}
TYPE_FP32 = 11  # This is its value in the enumeration of Triton's model configuration.


def _build(table: Mapping[str, Mapping[int, str]]) -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="ffnserve.proto", syntax="proto3")
    for message_name, fields in table.items():
        message = file.message_type.add(name=message_name)
        for number, declaration in fields.items():
            *labels, kind, name = declaration.split()
            field = message.field.add(name=name, number=number)
            field.label = _Field.LABEL_REPEATED if "repeated" in labels else _Field.LABEL_OPTIONAL
            if kind in table:
                field.type, field.type_name = _Field.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(_Field, f"TYPE_{kind.upper()}")
            if "oneof" in labels:
                field.oneof_index = 0
        if any(field.HasField("oneof_index") for field in message.field):
            message.oneof_decl.add(name="choice")
    described = descriptor_pool.DescriptorPool().AddSerializedFile(file.SerializeToString())
    return {name: message_factory.GetMessageClass(described.message_types_by_name[name]) for name in table}


_CLASSES = _build(_FIELDS)


def parse(kind: str, data: bytes) -> Message:
    try:
        return _CLASSES[kind].FromString(data)
    except DecodeError:
        raise undecodable() from None


def serialise(kind: str, /, **fields: Any) -> bytes:
    data: bytes = _CLASSES[kind](**fields).SerializeToString()
    return data


def undecodable() -> RequestError:
    return RequestError("undecodable", "the message is damaged, or is not the one that this call takes")
