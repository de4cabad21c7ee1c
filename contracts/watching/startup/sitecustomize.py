"""Python imports this at start-up in each process below `batchpact run`, in place of the user's own."""

import importlib
import os
import sys


def _start() -> None:
    folder = os.path.dirname(__file__)
    try:
        importlib.import_module("batchpact_startup").arm()
    except (ImportError, SyntaxError):
        pass  # another installation of Python, which has no batchpact and so runs no watched trainer
    finally:
        sys.path[:] = [entry for entry in sys.path if entry != folder]

    ours = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)  # the import that is running looks it up


if __name__ == "sitecustomize":
    _start()
