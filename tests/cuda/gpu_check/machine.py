"""The parts that record what the machine is."""

import ctypes
import importlib.metadata
import json
import re
import sys
from pathlib import Path

from tests.cuda.gpu_check.context import ROOT, Failure
from tests.cuda.gpu_check.report import CUDNN_PROPERTIES, VERSIONS

# From cudnn_graph.h.
DEVICEPROP_DESCRIPTOR, ATTR_DEVICE_ID, ATTR_JSON_REPRESENTATION = 38, 2700, 2702
TYPE_INT32, TYPE_CHAR = 23, 24


def open_device(context):
    job = ["--model=mlp", "--data=synthetic", "--steps=1", "--batch_size=4"]
    lines = context.run(ROOT / "bin/gradwire-trainer", *context.device_flags, *job)
    return next((line for line in lines if line.startswith("device:")), lines[0])


def library_versions():
    """The versions of the libraries that the plugin will load."""
    cudnn, cublas = ctypes.CDLL("libcudnn.so.9"), ctypes.CDLL("libcublas.so.13")
    cudnn.cudnnGetVersion.restype = ctypes.c_size_t
    numbers = [ctypes.c_int() for _ in range(3)]
    for major_minor_or_patch, number in enumerate(numbers):
        cublas.cublasGetProperty(major_minor_or_patch, ctypes.byref(number))
    return f"cuDNN {cudnn.cudnnGetVersion()}, cuBLAS {'.'.join(str(n.value) for n in numbers)}"


def python_packages():
    packages = {f"{each.name} {each.version}" for each in importlib.metadata.distributions()}
    return sorted(name for name in packages if re.match("torch |numpy |nvidia", name))


def save_versions(context):
    commands = [
        ["nvidia-smi"],
        ["nvidia-smi", "--query", "--display=CLOCK,POWER,COMPUTE,MEMORY"],
        ["ldd", context.options.plugin],
        ["uname", "-srm"],
        ["getconf", "GNU_LIBC_VERSION"],
        ["lscpu"],
        ["free", "-h"],
        ["df", "-h", ".", "/dev/shm"],
    ]
    summary = f"Gradwire {(ROOT / 'revision.txt').read_text()}, Python {sys.version.split()[0]}"
    with context.output_file(VERSIONS).open("w", buffering=1, encoding="utf-8") as file:
        print(summary, *python_packages(), sep="\n", file=file)
        for command in commands:
            try:
                lines = context.run(*command)
            except (Failure, OSError) as error:
                lines = [str(error)]
            print(f"\n$ {Path(command[0]).name}", *lines, sep="\n", file=file)
        libraries = library_versions()
        print(f"\n{libraries}", file=file)
    return f"{summary}, {libraries}"


def read_cudnn_properties(attribute, kind, values):
    """Returns the JSON of the device that one attribute, with its ctypes array, describes."""
    cudnn, descriptor = ctypes.CDLL("libcudnn.so.9"), ctypes.c_void_p()

    def call(name, *arguments):
        if status := getattr(cudnn, f"cudnnBackend{name}")(*arguments):
            message = ctypes.create_string_buffer(1000)
            cudnn.cudnnGetLastErrorString(message, ctypes.c_size_t(len(message)))
            raise Failure(f"cudnnBackend{name} gave status {status}: {message.value.decode()}")

    call("CreateDescriptor", DEVICEPROP_DESCRIPTOR, ctypes.byref(descriptor))
    call("SetAttribute", descriptor, attribute, kind, ctypes.c_int64(len(values)), values)
    call("Finalize", descriptor)
    size, request = ctypes.c_int64(), (descriptor, ATTR_JSON_REPRESENTATION, TYPE_CHAR)
    call("GetAttribute", *request, ctypes.c_int64(0), ctypes.byref(size), None)
    text = ctypes.create_string_buffer(size.value + 1)
    call("GetAttribute", *request, size, ctypes.byref(size), text)
    return text.value.decode()


def save_cudnn_properties(context):
    """With this file, cuDNN can plan convolutions for this GPU on a machine that has none."""
    text = read_cudnn_properties(ATTR_DEVICE_ID, TYPE_INT32, (ctypes.c_int32 * 1)(0))
    context.output_file(CUDNN_PROPERTIES).write_text(text)
    return f"{len(json.loads(text))} properties are in {CUDNN_PROPERTIES}"
