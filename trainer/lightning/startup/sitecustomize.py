"""Calls `treadle.lightning.install()` when Python starts, and then gets out of the program's way.

Any Python that inherits the environment runs this file, also one of another version that has no Treadle.
"""

import os
import sys
from importlib.util import find_spec

if __name__ == "sitecustomize":
    sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    if find_spec("treadle"):
        from treadle.lightning import install

        install()

    # Python imports only the first module of this name, so run the one that this file has hidden.
    _this_module = sys.modules.pop(__name__)
    if find_spec(__name__):
        __import__(__name__)
    else:
        sys.modules[__name__] = _this_module
