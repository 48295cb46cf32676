"""Listens as the user with the given id under names like weft's, and gives `weft stats` one bad answer on each."""

import json
import os
import socket
import sys
import time


def report(**fields):
    return json.dumps({"weft_stats": 1, "name": "impostor", **fields}).encode() + b"\n"


def endless(client):
    while True:
        client.sendall(b" " * 65536)


def dripping(client):
    while True:
        client.sendall(b" ")
        time.sleep(0.2)


def saying(answer):
    return lambda client: client.sendall(answer)


LIE = {"uid": 61001, "job": '7"} 1\n\x1b[2J', "links": {"tcp": {"reads": 3}, "made-up": {"reads": 1}}}
ANSWERS = [
    endless,
    dripping,
    saying(b"\xff\x1b[2J garbage\n"),
    saying(report(weft_stats=2)),
    saying(report(job="9" * 1000)),
    saying(report(links={"tcp": {"messages_sent": 2**64 - 1}})),
    saying(report(**LIE)),
]

os.setuid(int(sys.argv[1]))
for index, answer in enumerate(ANSWERS):
    if os.fork() == 0:
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(f"\0weft-live-impostor{index}")
        listener.listen()
        os.write(1, b"listening\n")
        while True:
            with listener.accept()[0] as client:
                try:
                    answer(client)
                except OSError:
                    pass
