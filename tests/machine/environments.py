"""Small real environments, in which `doctor` has no gigabyte to hash and no torch to wait for."""

import base64
import hashlib
import importlib.util
import json
import shutil
import subprocess
import sysconfig
import venv
from pathlib import Path


class Environment:
    def __init__(self, folder):
        venv.create(folder, symlinks=True)
        self.python = folder / "bin" / "python"
        self.site = Path(sysconfig.get_path("purelib", vars={"base": str(folder)}))
        for name in ("rollcage", "click", "msgspec", "packaging", "psutil", "numpy", "rich"):
            source = Path(importlib.util.find_spec(name).origin).parent
            (self.site / name).symlink_to(source)
            if (bundled := source.with_suffix(".libs")).exists():
                (self.site / bundled.name).symlink_to(bundled)

    def install(self, name, version, *libraries, requires=(), installer="pip"):
        """As pip would. Returns the package's folder."""
        package, metadata = self.site / name, self.site / f"{name}-{version}.dist-info"
        package.mkdir()
        metadata.mkdir()
        rows = []
        for library in libraries:
            digest = hashlib.sha256(Path(shutil.copy(library, package)).read_bytes()).digest()
            rows.append(f"{name}/{library.name},sha256={base64.urlsafe_b64encode(digest).decode().rstrip('=')},1\n")
        (metadata / "RECORD").write_text("".join(rows))
        (metadata / "INSTALLER").write_text(f"{installer}\n")
        (metadata / "METADATA").write_text("".join(f"Requires-Dist: {wanted}\n" for wanted in requires))
        return package

    def command(self, *arguments):
        return [str(self.python), "-m", "rollcage", *map(str, arguments)]

    def profile(self, path, prefix=(), **options):
        with open(path, "w") as file:
            subprocess.run([*prefix, *self.command("doctor", "--json")], stdout=file, check=True, **options)
        return json.loads(path.read_text())


def after(shell):
    """A prefix that runs a line of shell first."""
    return ["sh", "-c", f'{shell} && exec "$@"', "sh"]


def concerns(profile):
    """Less the one that every such environment has."""
    findings = [finding for finding in profile["findings"] if finding["check"] != "torch-import"]
    return {finding["check"]: finding for finding in findings if finding["severity"] != "note"}
