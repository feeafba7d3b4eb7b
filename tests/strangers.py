"""Requests from a second user of this machine. Only root can become one."""

import json
import os
import subprocess
import sys

import pytest

# It changes its user after its imports, since Python may lie where that user cannot read.
_VISIT = """
import encodings.idna, http.client, json, os, pwd, sys, urllib.parse
method, url, headers = json.loads(sys.argv[1])
url = urllib.parse.urlsplit(url)
os.setuid(pwd.getpwnam("nobody").pw_uid)
connection = http.client.HTTPConnection(url.netloc, timeout=120)
connection.request(method, f"{url.path or '/'}?{url.query}", headers=headers)
print(connection.getresponse().status)
"""
WEBSOCKET = {
    "Connection": "Upgrade",
    "Upgrade": "websocket",
    "Sec-WebSocket-Version": "13",
    "Sec-WebSocket-Key": "AAAAAAAAAAAAAAAAAAAAAA==",
}
needs_second_user = pytest.mark.skipif(os.geteuid() != 0, reason="only root can change its user")


def strangers_status(url, method="GET", headers=None):
    request = json.dumps([method, url, headers or {}])
    return int(subprocess.check_output([sys.executable, "-IS", "-c", _VISIT, request]))
