"""Builds the compiled core. All other metadata is in pyproject.toml."""

from pathlib import Path

from setuptools import Extension, setup

NATIVE = Path("aiocoll/_native")

setup(
    ext_modules=[
        Extension(
            "aiocoll._native._core",
            sources=sorted(map(str, NATIVE.glob("*/*.c"))),
            depends=sorted(map(str, NATIVE.glob("*/*.h"))),
            define_macros=[("Py_LIMITED_API", "0x030B0000"), ("_GNU_SOURCE", None)],
            # Fused multiply-adds would round differently from one processor to the next.
            extra_compile_args=[
                "-std=gnu11",
                "-O3",
                "-ffp-contract=off",
                "-fvisibility=hidden",
                "-Wall",
                "-Wextra",
            ],
            libraries=["m", "pthread"],
            py_limited_api=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
