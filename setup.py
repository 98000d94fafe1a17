"""The ecosystem's usual entry point. The metadata is in pyproject.toml."""

from setuptools import Extension, setup

kernels = Extension(
    "template.averaging.kernels",
    ["template/averaging/kernels.c"],
    extra_compile_args=["-O3", "-ffp-contract=off", "-fno-trapping-math"],
    libraries=["m"],
    optional=True,  # torch gives the same bytes, more slowly
)
setup(ext_modules=[kernels])
