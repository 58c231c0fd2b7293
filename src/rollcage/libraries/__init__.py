"""Has one module for each data library that needs more than torch's interfaces. `_libraries.py` loads them."""
