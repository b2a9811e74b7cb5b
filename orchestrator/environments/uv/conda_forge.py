"""Install one interpreter from conda-forge: `python conda_forge.py SPEC PREFIX`.

It is a process of its own so that Ctrl-C can end it and py-rattler stays out of the supervisor.
"""

import asyncio
import os
import sys


async def _install(spec: str, prefix: str) -> None:
    import rattler

    channel = os.environ.get("ORCHESTRATOR_CONDA_CHANNEL", "conda-forge")
    machine = rattler.VirtualPackage.detect()
    records = await rattler.solve([channel], [spec], virtual_packages=machine)
    await rattler.install(records, prefix, show_progress=False)


if __name__ == "__main__":
    try:
        asyncio.run(_install(*sys.argv[1:]))
    except Exception as error:
        print(error, file=sys.stderr, flush=True)
        os._exit(1)
    os._exit(0)  # py-rattler's threads may still be running, which shutdown does not survive
