"""Build ``kernels/cpu/*.cpp`` once for each instruction set of the target processor.

The results are plain shared libraries, which depend on neither Python's nor torch's version.
"""

import os
import sysconfig
from glob import glob

from setuptools import Extension, find_packages, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

FLAGS = [
    "-std=c++17",
    "-O2",
    "-g0",
    "-ffp-contract=fast",
    "-fopenmp-simd",  # The pragmas alone: no runtime is linked.
    "-fno-math-errno",
    "-fno-trapping-math",
    "-fvisibility=hidden",
    "-Wall",
    "-Wextra",
]
SETS: dict[str, list[str]] = {"baseline": []}  # SSE2 on x86-64, and NEON on ARM.
if sysconfig.get_platform().endswith(("x86_64", "amd64")):
    SETS["avx2"] = ["-mavx2", "-mfma"]
    SETS["avx512"] = ["-mavx512f", "-mavx512vl", "-mavx512dq", "-mavx512bw", "-mfma"]


class BuildLibraries(build_ext):
    def get_ext_filename(self, name):
        return os.path.join(*name.split(".")) + ".so"

    def get_export_symbols(self, extension):
        return []


class AnyPython(bdist_wheel):
    def get_tag(self):
        return "py3", "none", super().get_tag()[2]


if __name__ == "__main__":
    # These two are linked into the package, but a clone may have no symbolic links.
    beside = {f"kfac_gru.{name}": name for name in ("kernels", "distributed")}
    inside = find_packages(include=["kfac_gru*"])
    setup(
        packages=sorted({*inside, *beside, "kfac_gru.kernels.cpu", "kfac_gru.kernels.cuda"}),
        package_dir={"kfac_gru": "kfac_gru", **beside},
        ext_modules=[
            Extension(
                f"kfac_gru.kernels.cpu.lib{name}",
                sorted(glob("kernels/cpu/*.cpp")),
                depends=sorted(glob("kernels/**/*.h", recursive=True)),
                extra_compile_args=FLAGS + flags,
                optional=True,  # With no compiler, the package installs and warns when it is used.
            )
            for name, flags in SETS.items()
        ],
        cmdclass={"build_ext": BuildLibraries, "bdist_wheel": AnyPython},
    )
