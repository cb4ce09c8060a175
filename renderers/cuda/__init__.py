"""The rasteriser on a CUDA device.

geometry.py and shading.py hold the kernels, which distribute the functions of `falsifier.renderers.raster` over
threads. renderer.py launches them on torch's memory and stream.
"""

import numpy as np

# numba-cuda 0.30.4 overloads `np.row_stack` on import, and numpy 2.5 removed that alias. The `cuda` extra holds numpy
# below 2.5, but GPU images ship numba-cuda beside a newer one.
vars(np).setdefault("row_stack", np.vstack)
