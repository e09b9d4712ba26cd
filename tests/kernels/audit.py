"""What must hold of every kernel that any test launches."""

import functools
import re

from ptxcheck import cubin
from tests.witnesses.coverage import uncovered


def audit(launch):
    audit_binary(launch.binary)
    assert not uncovered(launch.forms), f"{launch.kernel} uses forms that no outside code vouches for"


@functools.cache
def audit_binary(binary):
    assert cubin.resources(binary.cubin).stack_bytes == 0, f"{binary.folder.name} spills"
    ptx = binary.ptx.read_text()
    asked = {int(count) for count in re.findall(r"setmaxnreg\S+\s+(\d+)", ptx)}
    kept = {int(count, 16) for count in re.findall(r"USETMAXREG[^;]*(0x\w+)", cubin.sass(binary.cubin))}
    assert asked == kept, f"{binary.folder.name} loses its setmaxnreg in the SASS"
    assert asked or "tcgen05" not in ptx, f"{binary.folder.name} has no register budgets"
