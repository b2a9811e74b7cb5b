"""Real projects, as their sdists hold them."""

import hashlib
import io
import subprocess
import tarfile
import urllib.request

import tomlkit

from orchestrator.environments.uv.tools import uv_path


def download(requirement):
    """uv finds the sdist in the caller's index, and runs none of its code."""
    resolve = [uv_path(), "pip", "compile", "-q", "--no-deps", "--format=pylock.toml", "-"]
    lock = subprocess.run(resolve, input=requirement, text=True, capture_output=True, check=True)
    sdist = tomlkit.parse(lock.stdout)["packages"][0]["sdist"]
    with urllib.request.urlopen(sdist["url"], timeout=120) as response:
        data = response.read()
    assert hashlib.sha256(data).hexdigest() == sdist["hashes"]["sha256"]
    return data


def unpack(requirement, folder):
    with tarfile.open(fileobj=io.BytesIO(download(requirement))) as archive:
        archive.extractall(folder, filter="data")
    [root] = folder.iterdir()
    return root
