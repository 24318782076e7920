import os
import signal

from hypothesis import settings

# The tests run on two workers, so a framework's own threads would only compete.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# TensorFlow's default depends on the CPU, and it runs NCHW layers only with oneDNN.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
# A shell's background job ignores Ctrl-C, and so would the processes that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None)
settings.load_profile("seeded")
