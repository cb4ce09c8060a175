"""The built-in scenarios, one a file. `falsifier.scenarios.LIBRARY` lists them."""
