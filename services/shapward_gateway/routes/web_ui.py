"""Serves the static files of the web page at `/`. The page uses only the public REST API."""

from pathlib import Path

from fastapi import APIRouter, HTTPException, Response

router = APIRouter(include_in_schema=False)

_STATIC_DIRECTORY = Path(__file__).parents[1] / "static"
# `mimetypes` depends on the Windows registry, and browsers reject a module with the wrong media type.
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_STATIC_FILES = {file.name: file for file in _STATIC_DIRECTORY.iterdir() if file.suffix in _MEDIA_TYPES}

_BASE_POLICY = "default-src 'none'; base-uri 'none'; form-action 'none'"
_PAGE_POLICY = (
    f"{_BASE_POLICY}; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; frame-src "
    "'self'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)
# A report has inline scripts. They run in an opaque origin, without storage or network access.
_VIEWER_POLICY = (
    f"{_BASE_POLICY}; sandbox allow-scripts allow-downloads; frame-ancestors 'self'; "
    "script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data: blob:; font-src data:"
)


@router.get("/", name="home")
def get_index_page() -> Response:
    return get_static_file("index.html")


@router.get("/page/{name}", name="page_file")
def get_static_file(name: str) -> Response:
    if (file := _STATIC_FILES.get(name)) is None:
        raise HTTPException(404, f"There is no static file {name!r}.")
    headers = {
        "Content-Security-Policy": _VIEWER_POLICY if name == "viewer.html" else _PAGE_POLICY,
        "Cache-Control": "no-cache",
        "Referrer-Policy": "no-referrer",
    }
    return Response(file.read_bytes(), headers=headers, media_type=_MEDIA_TYPES[file.suffix])
