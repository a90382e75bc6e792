"""Adds the simulated GPU to torch as it is imported.

Python runs this file at start-up, because `run.py` puts its folder on PYTHONPATH. So the processes that a
test starts have the device too, and those that never import torch pay nothing.
"""

import importlib
import os
import sys
from importlib.machinery import PathFinder, SourceFileLoader


class TorchFinder:
    def find_spec(self, name, path=None, target=None):
        spec = PathFinder.find_spec(name, path) if name == "torch" else None
        if spec is not None:
            spec.loader = TorchLoader(name, spec.origin)
        return spec


class TorchLoader(SourceFileLoader):
    def exec_module(self, module):
        from simulated_gpu import library

        backend = library.load()
        backend.set_device_count(int(os.environ.get("SIMULATED_GPUS", "1")))
        backend.register_storage_operators()
        backend.register_operators()

        super().exec_module(module)

        from simulated_gpu import collectives, kernels

        importlib.import_module(f"simulated_gpu.{library.kind()}").install()
        kernels.install()
        collectives.install()


sys.meta_path.insert(0, TorchFinder())
