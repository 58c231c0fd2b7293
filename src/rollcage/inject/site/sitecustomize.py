# This file is on PYTHONPATH only where rollcage.pth is not in effect, as after `pip install --target`. Any Python that
# the job starts reads it, so it keeps to syntax that all versions know.
import os
import sys

_here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _here]
if "ROLLCAGE_RUN" in os.environ:
    try:
        from rollcage.inject.startup import start
    except (ImportError, SyntaxError):
        pass
    else:
        start()

# Run the sitecustomize that this one hides, if there is one.
_this = sys.modules.pop("sitecustomize")
try:
    __import__("sitecustomize")
except ImportError as _error:
    sys.modules["sitecustomize"] = _this
    if "sitecustomize" not in str(_error):
        raise
