"""The project's build rules: native rules with its warnings and conventions filled in."""

# Contraction into fused multiply-adds would make results depend on the instruction set. With
# interposition, position-independent code would inline no function that a header declares.
COPTS = [
    "-std=c++20",
    "-Wall",
    "-Wextra",
    "-Winvalid-pch",
    "-Wno-missing-field-initializers",
    "-ffp-contract=off",
    "-fno-semantic-interposition",
]

# A test's own code is not optimized, which halves the time to compile it.
TEST_COPTS = COPTS + ["-O0", "-U_FORTIFY_SOURCE"]

# A source that starts from a precompiled gradwire_prefix.h compiles in about two thirds of the time.
_PREFIX = Label("//tools/bazel:prefix")
_INCLUDE_PREFIX = ["-include", "gradwire_prefix.h"]

def gw_library(name, copts = [], deps = [], **kwargs):
    """A C++ library. Options of its own rule out the precompiled header."""
    native.cc_library(
        name = name,
        copts = COPTS + (copts or _INCLUDE_PREFIX),
        deps = deps + [_PREFIX],
        **kwargs
    )

def gw_binary(name, deps = [], **kwargs):
    native.cc_binary(name = name, copts = COPTS + _INCLUDE_PREFIX, deps = deps + [_PREFIX], **kwargs)

def gw_test(name, deps, srcs = None, size = "small", copts = None, **kwargs):
    """A GoogleTest program. `copts` replace the options that leave it unoptimized."""
    native.cc_test(
        name = name,
        srcs = srcs or [name + ".cc"],
        size = size,
        copts = TEST_COPTS + ["-include", "gradwire_test_prefix.h"] if copts == None else COPTS + copts,
        deps = deps + [Label("//common/base:testing"), Label("//tools/bazel:test_prefix")],
        **kwargs
    )

def gw_proto(name, deps = [], **kwargs):
    """Compiles NAME.proto to the C++ library NAME and to NAME_pb2.py.

    Args:
      name: The file's name without `.proto`.
      deps: The `gw_proto` targets that it imports.
      **kwargs: Passed to the library.
    """
    source = name + ".proto"
    package = native.package_name()
    native.genrule(
        name = name + "_generate",
        srcs = native.glob(["*.proto"]) + ([Label("//proto:sources")] if package != "proto" else []),
        outs = [name + ".pb.h", name + ".pb.cc", name + "_pb2.py"],
        cmd = ("source=$(location {0}); out=$(RULEDIR); out=$${{out%{1}}}; " +
               "$(location @gradwire_system//:protoc) -I./$${{source%{1}/{0}}} --cpp_out=$$out " +
               "--python_out=$$out ./$$source").format(source, package),
        tools = ["@gradwire_system//:protoc"],
    )
    native.cc_library(
        name = name,
        srcs = [name + ".pb.cc"],
        hdrs = [name + ".pb.h"],
        copts = COPTS + _INCLUDE_PREFIX,
        deps = deps + [_PREFIX, "@gradwire_system//:protobuf"],
        tags = ["generated"],
        **kwargs
    )

def gw_pytest(name, data = [], size = "medium", **kwargs):
    """Runs NAME.py under pytest."""
    python = "@gradwire_python//:python"
    native.sh_test(
        name = name,
        srcs = [Label("//tools/bazel:run_pytest.sh")],
        args = ["$(rootpath %s)" % python, "$(rootpath %s.py)" % name],
        data = data + [name + ".py", python, Label("//:pyproject.toml")],
        size = size,
        **kwargs
    )
