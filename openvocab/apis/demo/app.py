"""The demo's HTTP interface, and the files of its page."""

from collections.abc import Callable
from pathlib import Path

import msgspec
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import FileResponse, PlainTextResponse, Response
from starlette.routing import Route

from openvocab.apis.demo.expiring import Expired
from openvocab.apis.demo.messages import Example, Query, Search
from openvocab.apis.demo.service import EXPORT_NAME, Demo

_PAGE = Path(__file__).with_name("page")
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}  # Windows may know others
_PAGE_HEADERS = {"Cache-Control": "no-cache", "Content-Security-Policy": "default-src 'self'; img-src data:"}
_MOST_BYTES = 100 << 20


def build_app(demo: Demo) -> Starlette:
    """Build the application. It answers only its own page, and not other sites that are open in the browser."""

    def route(method: str, path: str, action: Callable[[dict[str, str], bytes], object]) -> Route:
        """`action` is given the address's parameters and the body. What it gives is sent as JSON, or is a file."""

        async def respond(request: Request) -> Response:
            if _is_from_another_site(request):
                return PlainTextResponse("Only the demo's own page may ask this.", 403)
            parameters, body = {**request.query_params, **request.path_params}, await request.body()
            try:
                answer = await run_in_threadpool(action, parameters, body)
            except Exception as error:
                return PlainTextResponse(demo.explain(error), 410 if isinstance(error, Expired) else 400)
            if isinstance(answer, Path):
                return FileResponse(answer, filename=answer.name)
            return Response(msgspec.json.encode(answer), media_type="application/json")

        return Route(f"/api/{path}", respond, methods=[method])

    decode = msgspec.json.decode
    routes = [
        route("GET", "model", lambda at, body: demo.summary()),
        route("POST", "photos", lambda at, body: demo.open_photo(body, at.get("name", "The file"))),
        route("POST", "photos/{key}/detections", lambda at, body: demo.search(at["key"], decode(body, type=Search))),
        route(
            "POST", "photos/{key}/examples", lambda at, body: demo.start_learning(at["key"], decode(body, type=Example))
        ),
        route("POST", "exports", lambda at, body: demo.start_export(decode(body, type=Query))),
        route("GET", "jobs/{key}", lambda at, body: demo.jobs.get(at["key"]).state()),
        route("GET", f"jobs/{{key}}/{EXPORT_NAME}", lambda at, body: demo.exported_file(at["key"])),
        *(_page_file(path) for path in _PAGE.iterdir() if path.suffix in _MEDIA_TYPES),
    ]
    hosts = Middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])
    return Starlette(routes=routes, middleware=[hosts], max_body_size=_MOST_BYTES)


def _is_from_another_site(request: Request) -> bool:
    if site := request.headers.get("sec-fetch-site"):
        return site not in ("none", "same-origin")
    own = f"http://{request.url.netloc}"
    return request.headers.get("origin", own) != own  # all that Safari sent before 16.4


def _page_file(path: Path) -> Route:
    response = Response(path.read_bytes(), headers=_PAGE_HEADERS, media_type=_MEDIA_TYPES[path.suffix])
    return Route("/" + path.name.removesuffix("index.html"), response, methods=["GET"])
