"""Compiles a header once, for the sources that name it with `-include`."""

def _precompiled_header_impl(ctx):
    toolchain = ctx.attr._cc_toolchain[cc_common.CcToolchainInfo]
    features = cc_common.configure_features(ctx = ctx, cc_toolchain = toolchain)
    header = ctx.file.header
    outputs = []

    # Clang, which builds the fuzzer, has another format and reads the header itself.
    if toolchain.compiler == "gcc":
        output = ctx.actions.declare_file(header.basename + ".gch")
        variables = cc_common.create_compile_variables(
            feature_configuration = features,
            cc_toolchain = toolchain,
            user_compile_flags = ctx.fragments.cpp.copts + ctx.fragments.cpp.cxxopts + ctx.attr.copts,
            use_pic = True,
        )
        action = {"feature_configuration": features, "action_name": "c++-compile"}
        ctx.actions.run(
            executable = cc_common.get_tool_for_action(**action),
            arguments = cc_common.get_memory_inefficient_command_line(variables = variables, **action) +
                        ["-xc++-header", header.path, "-o", output.path],
            inputs = [header] + ctx.files.includes,
            outputs = [output],
            mnemonic = "PrecompileHeader",
            use_default_shell_env = True,
        )
        outputs.append(output)

    # GCC takes NAME.gch from the first folder that has it, and else NAME from a later one.
    context = cc_common.create_compilation_context(
        headers = depset(outputs + [header] + ctx.files.includes),
        quote_includes = depset([file.dirname for file in outputs + [header]]),
    )
    return [CcInfo(compilation_context = context)]

precompiled_header = rule(
    _precompiled_header_impl,
    attrs = {
        "copts": attr.string_list(doc = "Must be those of the sources, or GCC ignores the result."),
        "header": attr.label(allow_single_file = True),
        "includes": attr.label_list(allow_files = True, doc = "What the header includes."),
        "_cc_toolchain": attr.label(default = "@bazel_tools//tools/cpp:current_cc_toolchain"),
    },
    fragments = ["cpp"],
    toolchains = ["@bazel_tools//tools/cpp:toolchain_type"],
)
