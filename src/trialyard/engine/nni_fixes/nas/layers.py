"""NNI generates its mutable layers as code, writes that into its own package, and imports the file.

A program that starts during the write reads half of it. If the writer is killed, the half stays and
still passes as current. So the module is made from the code in memory, and the file is never run.
"""

import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from types import CodeType

_GENERATOR = "nni.nas.nn.pytorch.layers"


class _FromMemory(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        return compile(sys.modules[_GENERATOR].code, self.path, "exec", dont_inherit=True)


def find_spec(name: str) -> ModuleSpec | None:
    path = str(sys.modules[_GENERATOR].nn_cache_file_path)
    return spec_from_file_location(name, path, loader=_FromMemory(name, path))
