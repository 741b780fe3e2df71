workspace(name = "gradwire")

load("//third_party:dependencies.bzl", "gradwire_dependencies")

gradwire_dependencies()

load("//third_party:python.bzl", "pybind11", "python_environment")

python_environment(name = "gradwire_python")

pybind11(name = "gradwire_pybind11")
