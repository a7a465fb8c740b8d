"""Builds the CPU kernels. Where that fails, as with no C compiler, the install goes on without them."""

from glob import glob

from setuptools import Extension, setup

SOURCES = "engine/kernels/cpu/csrc"

kernels = Extension(
    "engine.kernels.cpu._kernels",
    sources=sorted(glob(f"{SOURCES}/*.c")),
    depends=sorted(glob(f"{SOURCES}/*.h")),
    libraries=["m", "pthread"],
    # Without -ffp-contract=off, a compiler may round a token's result differently in each size of tile.
    extra_compile_args=[
        "-std=gnu11",
        "-O3",
        "-g0",
        "-ffp-contract=off",
        "-fno-math-errno",
        "-fvisibility=hidden",
    ],
    optional=True,
    # A plain library for ctypes, which serves any version of Python.
    py_limited_api=True,
)

setup(ext_modules=[kernels], options={"bdist_wheel": {"py_limited_api": "cp311"}})
