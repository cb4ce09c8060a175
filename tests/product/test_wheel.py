import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
DIRECTORIES = ("scenarios", "renderers", "monitors")


def test_wheel_contains_all_package_files(tmp_path):
    source, skipped = tmp_path / "source", shutil.ignore_patterns("__pycache__")
    for directory in ("falsifier", *DIRECTORIES):
        shutil.copytree(ROOT / directory, source / directory, symlinks=True, ignore=skipped)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    build = "import sys, setuptools.build_meta as backend; backend.build_wheel(sys.argv[1])"
    subprocess.run([sys.executable, "-c", build, tmp_path], cwd=source, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("*.whl")
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    shutil.copytree(source / "falsifier", tmp_path / "flat" / "falsifier", ignore=skipped)
    assert packed == {
        path.relative_to(tmp_path / "flat").as_posix() for path in (tmp_path / "flat").rglob("*") if path.is_file()
    }
