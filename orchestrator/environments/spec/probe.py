"""A script that describes the Python which runs it, as one line of JSON after a given word.

It runs in an environment of the user's, and only reads.
"""

if __name__ == "__main__":
    import os
    import sys

    variables = dict(os.environ)
    here = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != here]

    import contextlib
    import importlib.metadata
    import json
    import site
    import sysconfig

    sites = [*site.getsitepackages(), *[site.getusersitepackages()] * bool(site.ENABLE_USER_SITE)]
    packages = []
    for package in importlib.metadata.distributions():
        with contextlib.suppress(Exception):  # what an uninstall has left behind
            metadata, info = package.metadata, str(getattr(package, "_path", ""))
            packages.append([metadata["Name"].strip(), metadata["Version"].strip(), info])
    description = {
        "implementation": sys.implementation.name,
        "executable": sys.executable,
        "prefix": sys.prefix,
        "version": "{}.{}.{}".format(*sys.version_info),
        "free_threaded": bool(sysconfig.get_config_var("Py_GIL_DISABLED")),
        "path": [entry for entry in sys.path if os.path.isabs(entry)],
        "sites": [entry for entry in sys.path if entry in sites],
        "scripts": sysconfig.get_path("scripts"),
        "variables": variables,
        "packages": packages,
    }
    print(f"\n{sys.argv[1]}{json.dumps(description)}")
