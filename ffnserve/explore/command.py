"""Takes the port, loads the model, and serves the page until it is interrupted."""

import socket
import sys
import threading
import webbrowser

from .web import web_server


def run(source: str, host: str, port: int, open_browser: bool) -> None:
    with _listen(host, port) as listening:
        # These take seconds to import, so a port that is in use is reported first.
        import transformers

        from .loading import open_explorer

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        with open_explorer(source) as explorer:
            url = _url(listening)
            print(f"Explore {source} at {url} (Ctrl+C stops it)", file=sys.stderr, flush=True)
            if open_browser:  # A browser in the terminal would not return until it is closed.
                threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()
            web_server(explorer, listening).run([listening])


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise OSError(f"cannot listen: {error.strerror}; choose another --host or --port") from error


def _url(listening: socket.socket) -> str:
    host, port = listening.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}/" if ":" in host else f"http://{host}:{port}/"
