"""The batched software rasteriser.

colour_pass.py and labels.py hold the CPU kernels. The functions that they call allocate nothing and process one vertex,
triangle or pixel at a time, so the CUDA kernels of `falsifier.renderers.cuda` share them.
"""

from falsifier.renderers.raster.renderer import MAX_ACTORS, Rasteriser

__all__ = ["MAX_ACTORS", "Rasteriser"]
