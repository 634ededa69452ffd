"""Installs the pretend GPU in any Python that has this folder on its path, as soon as that imports torch."""

import sys
from importlib.machinery import PathFinder


class _AfterTorch:
    def find_spec(self, name, path=None, target=None):
        if name != "torch" or (spec := PathFinder.find_spec(name)) is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_install(module):
            execute(module)
            import pretend_cuda

            pretend_cuda.install()

        spec.loader.exec_module = execute_and_install
        return spec


sys.meta_path.insert(0, _AfterTorch())
