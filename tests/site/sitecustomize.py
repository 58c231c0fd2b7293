"""Makes the interpreters that tests start cheaper. `conftest.py` puts this folder on their PYTHONPATH.

Each full garbage collection walks over all of torch's objects, and Python runs several during `import torch` and more
as it exits. Tests that are about how a job ends go without this file, through the `ordinary_interpreters` fixture.
"""

import atexit
import gc

gc.set_threshold(*gc.get_threshold()[:2], 1000)
atexit.register(gc.freeze)
