"""Runs a command that prints a JSON object, and adds its peak resident memory as the system counted it."""

import json
import resource
import subprocess
import sys

if __name__ == "__main__":
    finished = subprocess.run(sys.argv[1:], capture_output=True, text=True, check=False)
    if finished.returncode != 0:
        sys.exit(finished.stderr)
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * unit
    print(json.dumps(json.loads(finished.stdout) | {"peak_bytes": peak}))
