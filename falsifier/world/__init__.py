"""The state of a 3D world of bodies on the ground, which environments produce and renderers draw."""
