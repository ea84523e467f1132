"""Python runs this as it starts. It installs the simulator as soon as TensorFlow is imported."""

import importlib.machinery
import sys
from types import ModuleType
from typing import Any


class _AfterTensorFlow:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        spec: Any = importlib.machinery.PathFinder.find_spec(name) if name == "tensorflow" else None
        if spec:
            execute = spec.loader.exec_module

            def execute_and_install(module: ModuleType) -> None:
                from tests.simulated_gpu import runtime

                execute(module)
                runtime.install()

            spec.loader.exec_module = execute_and_install
        return spec


sys.meta_path.insert(0, _AfterTensorFlow())
