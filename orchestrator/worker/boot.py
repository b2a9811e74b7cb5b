"""The script that a worker process starts as.

It loads worker/ and protocol/ under a private name, so that nothing else of the host's
site-packages reaches the cell, and a pytest that a test starts knows nothing of them.
"""

if __name__ == "__main__":
    import gc
    import importlib
    import os
    import sys
    import types

    gc.disable()  # imports make little garbage; `main` turns it on again
    folder = os.path.dirname(os.path.realpath(__file__))
    # As with the `pytest` command, neither this folder nor the current one is importable.
    if sys.path and os.path.realpath(sys.path[0]) == folder:
        del sys.path[0]
    package = sys.modules["_orchestrator"] = types.ModuleType("_orchestrator")
    package.__path__ = [os.path.dirname(folder)]
    link = importlib.import_module("_orchestrator.worker.link").Link()
    importlib.import_module("_orchestrator.worker.main").main(link)
