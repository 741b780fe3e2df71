"""Runs clang-tidy as build actions, so that only changed files are checked again.

`--define=clang_tidy=PATH` names the program, of version 22 or later. By default it is the one on the
PATH.
"""

_FLAGS = ["-xc++", "-std=c++20", "-Wall", "-Wthread-safety", "-fopenmp"]

def _clang_tidy_impl(target, ctx):
    attr = ctx.rule.attr
    if CcInfo not in target or "generated" in attr.tags:
        return []
    context = target[CcInfo].compilation_context
    program = ctx.var.get("clang_tidy", "clang-tidy")
    reports = []
    for source in getattr(ctx.rule.files, "srcs", []):
        if source.extension != "cc":
            continue
        report = ctx.actions.declare_file("%s.%s.tidy" % (target.label.name, source.basename))
        args = ctx.actions.args()
        args.add_all([report, program, "--quiet", "--config-file=" + ctx.file._config.path, source, "--"] + _FLAGS)
        args.add(ctx.file._suppressions, format = "--warning-suppression-mappings=%s")
        args.add_all(context.defines, format_each = "-D%s")
        args.add_all(context.quote_includes, before_each = "-iquote")
        args.add_all(context.includes, format_each = "-I%s")
        args.add_all(context.system_includes, before_each = "-isystem")
        ctx.actions.run_shell(
            inputs = depset([source, ctx.file._config, ctx.file._suppressions], transitive = [context.headers]),
            outputs = [report],
            arguments = [args],
            command = 'out=$1; shift; "$@" >"$out" 2>&1 || { cat "$out"; exit 1; }',
            mnemonic = "ClangTidy",
            progress_message = "clang-tidy " + source.short_path,
            use_default_shell_env = True,
        )
        reports.append(report)
    return [OutputGroupInfo(clang_tidy = depset(reports))]

clang_tidy = aspect(
    _clang_tidy_impl,
    attrs = {
        "_config": attr.label(default = "//:.clang-tidy", allow_single_file = True),
        "_suppressions": attr.label(default = ":clang_tidy_suppressions.txt", allow_single_file = True),
    },
)
