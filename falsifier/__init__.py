"""Finds the scenes in which a system breaks its specification.

`__init__.pyi` lists the public names. Each is imported on first use, so that `import falsifier` is fast.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
