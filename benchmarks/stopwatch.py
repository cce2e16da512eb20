"""Runs a command, and prints its wall time and peak memory in GB.

It is a small process of its own, because a child's peak starts from its parent's.
"""

import json
import resource
import subprocess
import sys
import time

if __name__ == "__main__":
    start_time = time.perf_counter()
    status = subprocess.call(sys.argv[1:])
    seconds = time.perf_counter() - start_time
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    print("\nresult:", json.dumps({"wall": seconds, "memory": usage.ru_maxrss * 1024 / 1e9}))
    sys.exit(status)
