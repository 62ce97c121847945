"""What pyproject.toml cannot say: the optional C kernels, and the SDK's generated bindings."""

import runpy
import warnings
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_py import build_py

KERNELS = Path("host/wasmllm/kernels")

# It warns of folders that shadow a package, which this layout cannot have.
warnings.filterwarnings("ignore", "Editable installation")


class BuildWithBindings(build_py):
    def run(self) -> None:
        super().run()
        generate = runpy.run_path("guest-sdk/generate_bindings.py")["generate"]
        generate(Path("guest-sdk" if self.editable_mode else self.build_lib, "wasmllm_sdk"))


setup(
    cmdclass={"build_py": BuildWithBindings},
    # `package-data` names every file. Taking them from the manifest too makes setuptools mistake
    # the folders of WIT, templates and generated bindings for packages that were left out.
    include_package_data=False,
    ext_modules=[
        # A plain library, loaded with ctypes, so one wheel serves every Python and every processor.
        Extension(
            "wasmllm.kernels._kernels",
            sources=sorted(map(str, KERNELS.glob("*.c"))),
            depends=sorted(map(str, KERNELS.glob("*.h"))),
            extra_compile_args=(KERNELS / "compile_flags.txt").read_text().split(),
            extra_link_args=["-pthread", "-lm"],
            py_limited_api=True,
            optional=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
