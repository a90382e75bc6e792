"""Makes sure that gloo listens at an address which the job's other machines can reach."""

import ipaddress
import os
import socket
import struct
import sys
from contextlib import suppress

import torch.distributed as dist

from ..utils.errors import bad_input

_SIOCGIFADDR = 0x8915  # Linux's request for an interface's IPv4 address.


def choose_gloo_interface(store: dist.Store, rank: int, world_size: int) -> None:
    """Set `GLOO_SOCKET_IFNAME` if gloo's own choice would fail. All ranks call this before making a group.

    gloo listens at the address of the host's name, which Debian and Ubuntu map to loopback. In its place
    this takes the interface that leads to `MASTER_ADDR`. On the first machine that name may itself mean
    loopback, so the ranks tell each other what they resolve it to.
    """
    if world_size == 1:
        return
    store.set(f"treadle/master/{rank}", _outside_address(os.environ.get("MASTER_ADDR", "localhost")))
    if "GLOO_SOCKET_IFNAME" in os.environ or _outside_address(socket.gethostname()):
        return
    addresses = (store.get(f"treadle/master/{other}").decode() for other in range(world_size))
    master = next(filter(None, addresses), None)
    if master is None:  # All ranks are on this machine.
        return
    interface = _interface_towards(master)
    if interface is None:
        message = (
            f"The name of this machine, {socket.gethostname()}, resolves to no address that other machines "
            f"can reach. Set GLOO_SOCKET_IFNAME to the network interface that leads to {master}."
        )
        raise bad_input(RuntimeError(message))
    os.environ["GLOO_SOCKET_IFNAME"] = interface


def _outside_address(name: str) -> str:
    """The first address of a name, or an empty string if it has none or that is a loopback address."""
    try:
        address = str(socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)[0][4][0])
    except OSError:
        return ""
    return "" if ipaddress.ip_address(address).is_loopback else address


def _interface_towards(address: str) -> str | None:
    """The interface from which packets to an IPv4 address leave, if Linux can name it."""
    if sys.platform != "linux":
        return None
    import fcntl

    with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((address, 1))  # For UDP this only looks up the route, and sends nothing.
        own = socket.inet_aton(probe.getsockname()[0])
        for _, name in socket.if_nameindex():
            with suppress(OSError):  # The interface has no address.
                if fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))[20:24] == own:
                    return name
    return None
