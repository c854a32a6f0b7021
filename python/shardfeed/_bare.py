"""Runs the command from the extension module's path alone, with no site packages or variables.

Keepers are started this way, so that nothing of the user's runs in them.
"""

import sys
from importlib.machinery import ExtensionFileLoader, ModuleSpec

if __name__ == "__main__":
    path, *arguments = sys.argv[1:]
    loader = ExtensionFileLoader("_native", path)
    native = loader.create_module(ModuleSpec("_native", loader, origin=path))
    loader.exec_module(native)
    sys.exit(native.main(arguments, [sys.executable, "-I", "-S", __file__, path], sys.executable))
