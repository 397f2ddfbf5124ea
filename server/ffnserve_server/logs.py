"""The server's log, on standard error."""

import logging


def configure_logs() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("ffnserve").setLevel(logging.INFO)
