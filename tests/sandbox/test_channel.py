"""Only a message of the kind that is due, with the request's token, is taken from a solution."""

import socket
import struct

import pytest

from fibench.evaluation.messages import Times
from fibench.sandbox.channel import Channel, Done

FIELDS = '{"times": [%s], "busy": [0], "clock": "host"}'


def take(body):
    near, far = socket.socketpair()
    with near, far:
        channel = Channel(near, is_trusted=False)
        channel.token = "t"
        far.sendall(struct.pack("!Q", len(body)) + body.encode())
        return channel.receive(Times)


def test_a_reply_is_taken():
    assert take(f'["Times", "t", {FIELDS % 1.5}]') == Times(times=[1.5], busy=[0], clock="host")


@pytest.mark.parametrize(
    "body",
    [
        f'["Times", "other", {FIELDS % 1}]',
        f'["Times", "t", {FIELDS % -1}]',
        '["Done", "t", {}]',
        "{}",
        "[",
    ],
)
def test_anything_else_is_refused(body):
    with pytest.raises(ValueError, match=r"not one of|validation error|unexpected end"):
        take(body)


def test_a_reply_carries_the_token_of_its_request():
    near, far = socket.socketpair()
    with near, far:
        owner, child = Channel(near, is_trusted=False), Channel(far)
        owner.token = "fresh"
        owner.send(Done())
        child.send(child.receive(Done))
        assert owner.receive(Done) == Done()
