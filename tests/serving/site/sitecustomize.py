"""Refuses, and notes, whatever a server under test would send to another host."""

import os
import sys


def refuse_other_hosts(event, arguments):
    if event in ("socket.connect", "socket.sendto", "socket.getaddrinfo"):
        address = arguments[:2] if event == "socket.getaddrinfo" else arguments[1]
        if isinstance(address, tuple) and address[0] not in ("127.0.0.1", "::1", "localhost"):
            with open(os.environ["OTHER_HOSTS"], "a") as notes:
                print(event, address, file=notes)
            raise OSError(f"{address} is not this host")


sys.addaudithook(refuse_other_hosts)
