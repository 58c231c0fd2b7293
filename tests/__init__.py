"""Unless a test or one of its programs names another start method, workers are forked, as before Python 3.14."""

import multiprocessing
import multiprocessing.context

# Not set_start_method, which a program must still be free to call.
multiprocessing.context._default_context._default_context = multiprocessing.get_context("fork")
