"""`openvocab demo`: a page for trying a model, served on loopback."""

import errno
import logging
import socket

from openvocab.errors import UserError
from openvocab.extras import import_quietly

logger = logging.getLogger(__name__)

_LOOPBACK = "127.0.0.1"
_USUAL_PORTS = range(7860, 7960)


def serve(model: str, port: int | None) -> None:
    """Serve the page until the process is interrupted.

    model: any MODEL.
    port: on the loopback address; by default the first free one from 7860.
    """
    uvicorn = import_quietly("uvicorn")
    import_quietly("starlette")
    from openvocab.apis.demo.app import build_app
    from openvocab.apis.demo.service import Demo

    with _listen(port) as listener:  # before the model is loaded, which takes a while
        logger.info("Loading %s.", model)
        with Demo(model) as demo:
            config = uvicorn.Config(build_app(demo), log_level="warning", timeout_graceful_shutdown=1)
            logger.info("Open http://%s:%d in a browser. Ctrl-C stops the demo.", *listener.getsockname())
            uvicorn.Server(config).run([listener])


def _listen(port: int | None) -> socket.socket:
    if port is not None and not 0 <= port <= 65535:
        raise UserError(f"--port is {port}. It must be from 0 to 65535.")
    for candidate in _USUAL_PORTS if port is None else [port]:
        try:
            return socket.create_server((_LOOPBACK, candidate))
        except OSError as error:
            reason = "is in use" if error.errno == errno.EADDRINUSE else "can't be opened"
    raise UserError(f"Port {candidate} {reason}. Give another with --port.")
