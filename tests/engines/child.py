"""The other end of `harness.in_new_process`."""

import pickle
import pkgutil
import sys
from pathlib import Path

if __name__ == "__main__":
    name, call, result = sys.argv[1:]
    function = pkgutil.resolve_name(name)
    args, kwargs = pickle.loads(Path(call).read_bytes())
    Path(result).write_bytes(pickle.dumps(function(*args, **kwargs)))
