"""Installs the top-level folders under one namespace, and builds the CPU kernels if there is a C compiler."""

from glob import glob

from setuptools import Extension, find_packages, setup

FOLDERS = ("server", "engine", "grammar", "reasoning")
SOURCES = "engine/kernels/cpu/csrc"

kernels = Extension(
    "thinkgate.engine.kernels.cpu._kernels",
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

packages = find_packages(include=[f"{folder}*" for folder in FOLDERS])

setup(
    packages=["thinkgate", *(f"thinkgate.{package}" for package in packages)],
    # The links in thinkgate/ say the same to editors and linters. A build does not rely on them, since a
    # checkout on Windows turns links into text files.
    package_dir={"thinkgate": "thinkgate"} | {f"thinkgate.{folder}": folder for folder in FOLDERS},
    package_data={
        "thinkgate": ["py.typed"],
        "thinkgate.server.playground": ["*.html"],
        "thinkgate.server.inputs.templates": ["*.jinja"],
    },
    ext_modules=[kernels],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
