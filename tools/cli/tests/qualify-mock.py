"""Stands in for one end of the meeting of weft qualify, in the test's own network."""

import json
import socket
import sys
import time

PLACE = ("198.18.0.1", 18521)


def send(end: socket.socket, value: object) -> None:
    end.sendall(json.dumps(value).encode() + b"\n")


def dying_rank(release: str) -> None:
    """Joins, and dies at its first order."""
    while True:
        with socket.socket() as leader:
            if leader.connect_ex(PLACE) == 0:
                send(leader, {"weft_qualify": release, "host": "n3", "machine": "", "rank": 2, "token": " 7 "})
                leader.recv(1)
                return
        time.sleep(0.1)


def false_leader() -> None:
    """Sends the variables that only a rank's own parent may. The rank must hang up without a word."""
    rank, _ = socket.create_server(PLACE).accept()
    lines = rank.makefile()
    lines.readline()
    send(rank, {"variables": [["FI_WEFT_LINKS", "shm"]], "longest_silence": {"secs": 1, "nanos": 0}})
    assert lines.read() == ""


if sys.argv[1] == "dying-rank":
    dying_rank(sys.argv[2])
else:
    false_leader()
