import os

from hypothesis import settings

# The tests run on two workers, so a framework's own threads would only compete.
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile("seeded", derandomize=True, deadline=None)
settings.load_profile("seeded")
