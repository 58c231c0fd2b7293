"""The two things that pyproject.toml cannot declare: the C libraries and the start-up hook."""

import shutil
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py


class BuildWithHook(build_py):
    def run(self):
        super().run()
        # Python runs a .pth file only at the top of site-packages, which is the top of the wheel.
        top = Path(self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib)
        top.mkdir(parents=True, exist_ok=True)
        shutil.copy("src/rollcage/inject/rollcage.pth", top)


class BuildUnderOneName(build_ext):
    def get_ext_filename(self, fullname):
        # The name that the modules of capture/ load. From Python 3.15 on, setuptools would add the platform to it.
        return f"{Path(*fullname.split('.'))}.abi3.so"


# A free-threaded Python installs no abi3 wheel, and setuptools refuses to build one there. It gets a wheel of its own.
limited_api = not sysconfig.get_config_var("Py_GIL_DISABLED")

# Plain shared libraries, loaded with ctypes. Optional, so that the install succeeds without a compiler.
libraries = [
    Extension(
        f"rollcage.capture._{name}",
        [f"src/rollcage/capture/{name}.c"],
        extra_compile_args=["-std=gnu11", "-fasynchronous-unwind-tables"],
        extra_link_args=["-Wl,-z,now"],  # Lazy binding would run the dynamic linker inside the handler or `malloc`.
        libraries=["dl", "pthread"],
        py_limited_api=limited_api,
        optional=True,
    )
    for name in ("handler", "guard_pages")
]
setup(
    ext_modules=libraries if sys.platform == "linux" else [],
    cmdclass={"build_py": BuildWithHook, "build_ext": BuildUnderOneName},
    options={"bdist_wheel": {"py_limited_api": "cp310"}} if limited_api else {},  # One wheel serves every version.
)
