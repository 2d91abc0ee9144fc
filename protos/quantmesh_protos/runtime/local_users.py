"""Tells which user of this machine holds a TCP socket, from the kernel's tables of sockets."""

import contextlib
import ipaddress
from pathlib import Path

_TABLES = ("/proc/net/tcp", "/proc/net/tcp6")


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def socket_users(local_port: int, remote_port: int = 0) -> set[int | None]:
    """Gives the user id of every socket between these two ports. A listening socket has the remote port 0.

    A socket that its process has closed gives None, because the tables then show root whoever had it.
    """
    users: set[int | None] = set()
    for table in _TABLES:
        with contextlib.suppress(OSError):
            for row in Path(table).read_text().splitlines()[1:]:
                _, local, remote, _, _, _, _, user, _, inode, *_ = row.split()
                if local.endswith(f":{local_port:04X}") and remote.endswith(f":{remote_port:04X}"):
                    users.add(None if inode == "0" else int(user))
    return users
