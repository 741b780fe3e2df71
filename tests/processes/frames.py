"""The frames of the internal wire, for tests that play a trainer with a stock gRPC client."""

import struct

TRAIN = "/gradwire.wire.ParameterServer/Train"


def encode_frame(header, payload=b""):
    """The header is a protobuf message, or its bytes."""
    if not isinstance(header, bytes):
        header = header.SerializeToString()
    return struct.pack("<I", len(header)) + header + payload


def decode_frame(message, header_type):
    """Returns the parsed header and the payload."""
    end = 4 + struct.unpack_from("<I", message)[0]
    return header_type.FromString(message[4:end]), message[end:]
