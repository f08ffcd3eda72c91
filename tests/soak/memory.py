import re
from pathlib import Path

from harness import Server


def resident_mib(server: Server, peak: bool = False) -> float:
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    (kib,) = re.findall(rf"{'VmHWM' if peak else 'VmRSS'}:\s+(\d+)", status)
    return int(kib) / 1024
