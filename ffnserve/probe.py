"""The container's health check: exits 0 if the server beside it is ready."""

import os
import ssl
import sys
from http.client import HTTPConnection, HTTPSConnection

if __name__ == "__main__":
    setting = os.environ.get("FFNSERVE_PORT", "")
    port = int(setting) if setting.isdigit() else 8000
    connection = HTTPConnection("127.0.0.1", port, timeout=5)
    if os.environ.get("FFNSERVE_SSL_CERTFILE"):
        # The certificate names the public host, and nothing secret is sent.
        connection = HTTPSConnection("127.0.0.1", port, timeout=5, context=ssl._create_unverified_context())
    connection.request("GET", "/health/ready")
    sys.exit(connection.getresponse().status != 200)
